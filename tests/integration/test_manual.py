"""Types each page's commands, in order, in a folder that holds the files they name.

They run in this process, on local ranks, with settings added that make the job small.
"""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow
import pytest
from PIL import Image
from transformers import AutoTokenizer

from raynpu import cli
from raynpu.config.layers import nest
from raynpu.data.images.datasets import Shapes
from raynpu.launch.local import LocalLauncher, local_pool
from raynpu.launch.ray import sweep as ray_sweep
from tests.integration.test_docs import PAGES
from tests.support.download_models import cached_model
from tests.support.lm.pairs import write_pairs
from tests.support.lm.tiny import save_model
from tests.support.runs import ROOT, TINY_LM, overrides

# Commands that start like this are not typed here, and why.
ELSEWHERE = {
    ("make ", ".ci/run"): "they run these tests",
    ("ray job submit ", "name = raynpu.submit("): "test_ray.py has a cluster for them",
    ("from ray.train import ",): "ascend/test_cluster.py runs the examples that it is taken from",
    ("import ray\n",): "lm/test_prepare.py has a cluster for Datasets",
    ("chats = [",): "it leaves its records out, and test_local_api.py trains on such lists",
    ("pip install git+",): "test_shipping.py installs",
    ("source ", "ray get-auth-token ", "ray start "): "they set up an Ascend node",
    ("raynpu prepare INPUT...",): "it is a synopsis",
    ("raynpu train configs/pretrain/pythia-70m.yaml data.tokenizer=",): "lm/test_s3_tokens.py has a server for it",
    ("lm_eval ", "atc "): "they are other projects' commands",
}
# The steps of long runs, as steps of these brief ones.
SHORTENED = {"@20000": "@2", "@30000": "@1", "decay_steps=3000": "decay_steps=1"}
ON_CPUS = {"cluster": {"launcher": "local", "device": "cpu"}, "engine.precision": "fp32", "train.loader_workers": 0}
BRIEF = {"train": {"steps": 2, "batch_size": 4}, "eval.max_samples": 2, "mlflow.enabled": False}
SMALL_LM = {"model.config": {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}, "data.seq_len": 16}
SMALL_SEGMENTER = {"model.encoder": "test_resnet", "data.crop_size": 64}
TEXT = "".join(f"The square of {number} is {number**2}. " for number in range(300))


def blocks_of(page, language):
    return re.findall(rf"^ *```{language}\n(.*?)^ *```", page.read_text(), re.MULTILINE | re.DOTALL)


def typed_here(commands):
    return [command for command in commands if not any(command.startswith(starts) for starts in ELSEWHERE)]


def commands_of(page):
    lines = [line for block in blocks_of(page, "sh") for line in block.replace("\\\n", "").splitlines()]
    return typed_here(line.strip() for line in lines)


def added_to(words, page):
    segments = page.stem in ("segmentation", "images-to-onnx") or "jobs/segment.py" in words
    model = SMALL_SEGMENTER if segments else SMALL_LM
    if page.stem in ("chat", "text-to-chat", "preferences"):
        model = {"data.seq_len": 128}
    if "train.branch_from=trunk" in words:
        model |= {"train.steps": 4, "schedule.decay_steps": 2}
    return {
        "train": overrides(ON_CPUS, BRIEF, model, "cluster.workers=2"),
        "jobs/segment.py": overrides(ON_CPUS, BRIEF, model, "cluster.workers=2"),
        "evaluate": ["cluster.launcher=local", "mlflow.enabled=false"],
        "verify": ["cluster.launcher=local", "--samples=1"],
        "prepare": ["cluster.launcher=local"],
        "doctor": ["cluster.launcher=local"],
        "sync": ["mlflow.uri=sqlite:///server.db"],
    }.get(words[1], [])


@pytest.fixture
def desk(tmp_path, monkeypatch, warm_forks):
    def open_launcher(config):
        workers = (config.cluster.worker_range or (1,))[0]
        return LocalLauncher(config, "cpu", local_pool("cpu", workers), warm_forks.start_rank)

    monkeypatch.setattr("raynpu.launch.choice.open_launcher", open_launcher)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAYNPU_STORAGE")
    monkeypatch.chdir(tmp_path)
    for name in ("configs", "jobs"):
        Path(name).symlink_to(ROOT / name)
    for name in ("corpus.txt", "other.txt"):
        Path(name).write_text(TEXT)
    Path("recipe.yaml").write_text(json.dumps(nest(TINY_LM | SMALL_LM | {"mlflow.enabled": False})))
    return tmp_path


def provide_language_models(request):
    cached_model("EleutherAI/pythia-70m", "tokenizer.json")
    data = request.getfixturevalue("shared_data")
    Path("shards").mkdir()
    Path("shards/0.jsonl.zst").write_bytes(pyarrow.compress(json.dumps({"text": TEXT}).encode(), "zstd", asbytes=True))
    Path("lambada_test.jsonl").symlink_to(data / "text/lambada/lambada_test_first500.jsonl")
    Path("pythia").mkdir()
    for name in ("pythia/70M.yml", "local_setup.yml"):
        Path(name).symlink_to(data / "configs/neox" / name)


def provide_chat(request):
    """A folder of that name stands in for the model, with its tokenizer and far fewer weights."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(cached_model(name, "tokenizer.json"))
    save_model(name, "llama", vocab_size=len(tokenizer), max_position_embeddings=2048)
    tokenizer.save_pretrained(name)
    write_chats()


def provide_preferences(request):
    provide_chat(request)
    write_pairs(Path("pairs.jsonl"), range(12))


def provide_text_to_chat(request):
    Path("docs.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in topics.values()))
    write_chats()


def write_chats():
    turns = [
        [{"role": "user", "content": f"{n} squared?"}, {"role": "assistant", "content": str(n * n)}] for n in range(40)
    ]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in turns))


def provide_phases(request):
    trunk = {
        "run.storage": str(Path("raynpu_runs").resolve()),
        "train.steps": 1,
        "data.train": str(Path("corpus.txt").resolve()),
    }
    request.getfixturevalue("train")(BRIEF, SMALL_LM, trunk, name="trunk")


def provide_segmentation(request):
    for split, folders in {"train": ("img", "gt"), "val": ("val", "val-gt"), "test": ("photos",)}.items():
        for index in range(4):
            image, labels = Shapes(split, 4)[index]
            for folder, picture in zip(folders, (image, Image.fromarray(labels.astype("u1"))), strict=False):
                Path(folder).mkdir(exist_ok=True)
                picture.save(f"{folder}/{index}.png")


def provide_images_to_onnx(request):
    for index in range(12):
        for folder in ("labelled", "photos"):
            Path(folder).mkdir(exist_ok=True)
            Shapes("train", 12)[index][0].save(f"{folder}/{index}.png")
        scratch = {"label": "scratch", "shape_type": "rectangle", "points": [[index, 5], [index + 20, 9]]}
        Path(f"labelled/{index}.json").write_text(json.dumps({"imagePath": f"{index}.png", "shapes": [scratch]}))


def provide_tracking(request):
    request.getfixturevalue("train")(TINY_LM).folder.rename("RUN_FOLDER")


def provide_recovery(request):
    Path("RUN").symlink_to(request.getfixturevalue("train")(TINY_LM).folder)


PROVIDERS = {
    "chat": provide_chat,
    "text-to-chat": provide_text_to_chat,
    "images-to-onnx": provide_images_to_onnx,
    "phases": provide_phases,
    "preferences": provide_preferences,
    "recovery": provide_recovery,
    "language-models": provide_language_models,
    "segmentation": provide_segmentation,
    "tracking": provide_tracking,
    "verify": provide_recovery,
}


def run_as_typed(words, monkeypatch):
    monkeypatch.setattr(sys, "argv", words[1:])
    with pytest.raises(SystemExit) as ending:
        cli.main(words[1:]) if words[0] == "raynpu" else runpy.run_path(words[1], run_name="__main__")
    return ending.value.code


@pytest.mark.thorough
@pytest.mark.parametrize("page", [p for p in PAGES if commands_of(p) and p.stem != "sweeps"], ids=lambda p: p.stem)
def test_a_pages_commands_succeed(page, desk, request, monkeypatch, capsys):
    PROVIDERS.get(page.stem, bool)(request)
    for command in commands_of(page):
        for long, short in SHORTENED.items():
            command = command.replace(long, short)
        words = shlex.split(command.partition(" > ")[0], comments=True)
        words = [str(Path(word).expanduser()) if word.startswith("~") else word for word in words]
        status = run_as_typed([*words, *added_to(words, page)], monkeypatch)
        printed = capsys.readouterr()
        assert status == 0 and printed.out, f"{command}\n{printed.err}"
        # RUN stands for the run that was trained last.
        if checkpoint := re.search(r"^Checkpoint +(/.*)", printed.out, re.MULTILINE):
            Path("RUN").unlink(missing_ok=True)
            Path("RUN").symlink_to(Path(checkpoint[1]).parents[1])


def test_the_sweeps_get_as_far_as_their_trials(desk, monkeypatch):
    """test_sweep.py runs trials, which takes a minute for each."""
    started = []
    monkeypatch.setattr(ray_sweep, "run_trials", lambda config, trials, *_: started.append(len(trials)))
    statuses = [run_as_typed(shlex.split(command), monkeypatch) for command in commands_of(ROOT / "docs/sweeps.md")]
    assert (started, statuses) == ([3, 16], [130, 130])


@pytest.mark.thorough
def test_the_python_examples_run(desk, capsys):
    """test_extending.py runs those of docs/extending.md."""
    pages = [page for page in PAGES if page.stem != "extending"]
    (example,) = typed_here(block for page in pages for block in blocks_of(page, "python"))
    exec(example, names := {})
    assert names["result"].step == 200 and names["result"].checkpoint in capsys.readouterr().out
