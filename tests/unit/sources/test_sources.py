"""Models in and out: export, generate, `train.init_from`, MLflow's addresses, and what is refused."""

import json
import os
import shutil

import mlflow
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from raynpu import InputError
from raynpu.cli.models import generate
from raynpu.commands.export import export
from raynpu.sources.source import open_task
from raynpu.tasks.lm.task import LanguageModelTask
from tests.support.runs import ENGINES, TINY_LM, largest_difference

SIZES = TINY_LM["model.config"]


@pytest.fixture(scope="module", autouse=True)
def no_server_of_another_test():
    mlflow.set_tracking_uri(None)


@pytest.fixture(scope="module")
def trained(module_train):
    tracked = {"mlflow.enabled": True, "log.tensorboard": True, "eval.every": 2, "checkpoint.every": 2}
    return module_train(TINY_LM, {"model": {"family": "gpt2", "config": SIZES}}, tracked, "optimizer.lr=0.02")


@pytest.mark.parametrize("engine", ["ddp", "zero3"])
@pytest.mark.parametrize(("family", "is_tied"), [("gpt_neox", False), ("llama", True), ("gpt2", True)])
@pytest.mark.thorough
def test_an_export_gives_the_trained_logits(train, web_vocabulary, tmp_path, engine, family, is_tied):
    model = {"family": family, "config": SIZES | {"tie_word_embeddings": is_tied}}
    (tmp_path / "val.txt").write_text(text := "The model is to be exported, and then scored.")
    data = {"tokenizer": web_vocabulary, "val": str(tmp_path / "val.txt")}
    layers = [TINY_LM, ENGINES[engine], {"model": model, "data": data, "optimizer.lr": 0.02}]
    run = train(*layers, workers=2)
    export(str(run.folder), str(tmp_path / "out"), [], None)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    ids = AutoTokenizer.from_pretrained(tmp_path / "out")(text, return_tensors="pt").input_ids
    reference = LanguageModelTask(train.config(*layers)).build_model().eval()
    weights = run.weights()
    for name, parameter in reference.named_parameters():
        parameter.data.copy_(weights[name])
    output = exported(ids, labels=ids)
    assert output.logits.shape[-1] == 5120 and (output.logits - reference(ids).logits).abs().max() < 1e-5
    assert (exported.get_input_embeddings().weight is exported.get_output_embeddings().weight) == is_tied
    # This loss came from the model that the engine held.
    assert output.loss.item() == pytest.approx(run.result["metrics"]["val/loss"], abs=1e-5)


@pytest.mark.thorough
def test_every_kind_of_source_gives_the_same_weights(trained, module_train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    here = [{"run.storage": str(module_train.storage)}]
    registered = export(str(trained.folder), str(tmp_path / "out"), [], "tiny")["registered"]
    assert registered == "models:/tiny/1"
    shutil.copytree(tmp_path / "out", tmp_path / "plain", ignore=shutil.ignore_patterns("raynpu.json"))
    run_id = trained.result["mlflow_run_id"]
    logged = mlflow.MlflowClient(trained.returned.mlflow_uri).get_run(run_id).data.tags["raynpu.model"]
    folders = [trained.folder, f"{trained.folder}@best", trained.checkpoint(), tmp_path / "out", tmp_path / "plain"]
    for name in [*folders, f"runs:/{run_id}", logged, registered, "models:/tiny/latest"]:
        source, task = open_task(str(name), [*here, "data.seq_len=8"])
        model = task.model_spec.restore(source.weights(task))
        assert largest_difference({n: p.detach() for n, p in model.named_parameters()}, trained.weights()) == 0, name
    assert "MLFLOW_TRACKING_URI" not in os.environ
    with pytest.raises(InputError, match="does not give models:/absent/1"):
        open_task("models:/absent/1", here)
    with pytest.raises(InputError, match="is not an empty folder"):
        export(str(trained.folder), str(tmp_path / "out"), [], None)


def test_an_evaluation_is_linked_to_its_checkpoint(trained, module_train):
    result = module_train.evaluate(trained.checkpoint(2), "mlflow.enabled=true", workers=2)
    assert result.metrics["val/loss"] == pytest.approx(trained.curve("val/loss")[2], abs=1e-5)
    client = mlflow.MlflowClient(result.mlflow_uri)
    logged = client.get_run(result.mlflow_run_id)
    (model,) = client.search_logged_models([logged.info.experiment_id], "name = 'checkpoint-00000002'")
    linked = {point.key: point.value for point in model.metrics if point.run_id == result.mlflow_run_id}
    assert linked == logged.data.metrics == result.metrics
    assert logged.data.tags["raynpu.source_run_id"] == trained.result["mlflow_run_id"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_scores_nearly_the_same(trained, train, precision):
    loss = train.evaluate(trained.folder, f"engine.precision={precision}").metrics["val/loss"]
    assert 0 < abs(loss - trained.curve("val/loss")[4]) < 0.02


@pytest.mark.parametrize("engine", ["ddp", "zero3"])
def test_a_run_starts_from_the_weights_of_a_source(trained, train, engine):
    source = trained.checkpoint() if engine == "ddp" else trained.folder / "model"
    options = {"data": TINY_LM["data"], "train": {"steps": 1, "init_from": str(source)}, "eval.max_samples": 8}
    run = train(options, ENGINES[engine], "optimizer.lr=0", workers=2)
    assert largest_difference(run.weights(), trained.weights()) == 0


@pytest.mark.thorough
def test_pythia_is_trained_on(train, pythia_14m):
    options = {"data": {"train": "builtin://python-docs", "seq_len": 64}, "train": {"steps": 1, "batch_size": 4}}
    run = train(options, f"train.init_from={pythia_14m}", "eval.enabled=false", "optimizer.lr=1e-5")
    assert run.curve()[1] < 6 and AutoTokenizer.from_pretrained(run.folder / "model").eos_token_id == 0


def test_generate_is_greedy_or_seeded_and_outruns_the_context(trained, capsys):
    def text(**options):
        generate(str(trained.folder), ["cluster.device=cpu"], prompt="The ", as_json=True, **options)
        return json.loads(capsys.readouterr().out)["text"]

    model = AutoModelForCausalLM.from_pretrained(trained.folder / "model")
    greedy = model.generate(torch.tensor([list(b"The ")]), max_new_tokens=8, do_sample=False)[0]
    assert text(temperature=0, max_tokens=8) == bytes(greedy.tolist()).decode()
    assert text(max_tokens=40) == text(max_tokens=40) != text(max_tokens=40, seed=1)


def curve_in(folder, metric):
    return {event.step: event.value for event in EventAccumulator(str(folder)).Reload().Scalars(metric)}


def test_tensorboard_holds_the_curves(trained):
    for metric in ("train/loss", "val/loss"):
        assert curve_in(trained.folder / "tensorboard", metric) == pytest.approx(trained.curve(metric))


@pytest.mark.parametrize(
    ("file", "source", "said"),
    [
        ("model.nemo", "model.nemo", "NeMo's export to Hugging Face"),
        ("neox/global_step10/layer_00-model_00-model_states.pt", "neox", "convert_neox_to_hf.py"),
        ("neox/mp_rank_00_model_states.pt", "neox", "convert_neox_to_hf.py"),
        ("old/pytorch_model.bin", "old", "pickled"),
        ("model.ckpt", "model.ckpt", "pickled"),
    ],
)
def test_another_tool_s_checkpoint_is_refused_with_a_pointer(tmp_path, file, source, said):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_bytes(b"never opened")
    with pytest.raises(InputError, match=said):
        open_task(str(tmp_path / source), [])


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained.folder / "model", tmp_path / "model")


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def test_code_that_comes_with_a_model_is_not_run(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit(folder / "raynpu.json", lambda stored: stored | {"config": stored["config"] | {"task": "own:Task"}})
    with pytest.raises(InputError, match="Add task=own:Task"):
        open_task(str(folder), [])
    (folder / "raynpu.json").unlink()
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    edit(folder / "config.json", lambda config: config | code)
    source, task = open_task(str(folder), ["data.seq_len=16"])
    assert source.weights(task)
    edit(folder / "config.json", lambda config: config | {"model_type": "own"})
    with pytest.raises(InputError, match="brings its own code"):
        open_task(str(folder), [])
    assert not (folder / "ran").exists()


def test_weights_that_do_not_fit_or_open_are_refused(folder):
    source, task = open_task(str(folder), ["model.config.num_hidden_layers=3"])
    with pytest.raises(InputError, match=r"does not fit this model: .*h.2.* is absent there"):
        source.weights(task)
    (folder / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="no safetensors weights that open"):
        source.weights(task)
