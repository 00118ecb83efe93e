"""A token file, a run and a model each know their tokenizer by its content."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from tokenizers import Tokenizer, normalizers

import raynpu
from raynpu import InputError, RunFailed
from raynpu.api import training_config
from raynpu.commands.export import export
from raynpu.commands.prepare import prepare
from raynpu.data.text.token_files import megatron
from raynpu.data.text.tokenizing.fingerprint import Fingerprint
from raynpu.driver.plan import make_plan
from raynpu.sources.source import open_task
from raynpu.storage import Location
from tests.support.lm.tiny import TEXT, bpe, save_model, save_tokenizer
from tests.support.runs import TINY_LM
from tests.support.services import s3_server


def swapped():
    stated = json.loads(bpe().to_str())
    vocabulary = stated["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    return Tokenizer.from_str(json.dumps(stated))


def lowercasing():
    made = bpe()
    made.normalizer = normalizers.Lowercase()
    return made


def extended(*tokens):
    made = bpe()
    made.add_tokens(list(tokens or ["<tool>", "the day"]))
    return made


OTHERS = {"other tokens": swapped, "other rules": lowercasing, "290 tokens": lambda: bpe(size=290)}


def saved(made, path):
    made.save(str(path))
    return str(path)


def prepared(folder, tokenizer):
    (folder / "text.txt").write_text(TEXT)
    return prepare([str(folder / "text.txt"), "cluster.launcher=local"], tokenizer, str(folder / "tokens"))["prefix"]


def plan(*layers):
    return make_plan(training_config([TINY_LM, *layers]))


def test_a_reserved_token_may_be_renamed_and_no_other():
    assert Fingerprint.of(extended("<|reserved_token_0|>")).difference(extended("<tool>")) is None
    assert Fingerprint.of(extended("<think>")).difference(extended("<tool>"))


@pytest.mark.parametrize("reason", OTHERS)
def test_a_token_file_takes_its_own_tokenizer_or_an_extension(tmp_path, reason):
    prefix = prepared(tmp_path, saved(bpe(), tmp_path / "own.json"))
    save_tokenizer(tmp_path / "folder")
    for name in (tmp_path / "folder", saved(extended(), tmp_path / "more.json")):
        assert plan(f"data.train={prefix}", f"data.tokenizer={name}").samples
    saved(OTHERS[reason](), tmp_path / "own.json")
    for use in (f"data.train={prefix}.bin", f"data.val={prefix}"):
        with pytest.raises(InputError, match=f"not the tokenizer that made .*{reason}"):
            plan(use, f"data.tokenizer={tmp_path / 'own.json'}")
    with pytest.raises(InputError, match=r"bytes is not the tokenizer(.|\n)*Set data.tokenizer=.*own.json"):
        plan(f"data.train={prefix}", "model.config.vocab_size=300")


def test_a_token_file_of_another_program_opens_beside_an_old_record_or_none(tmp_path):
    prefix = prepared(tmp_path, saved(bpe(), tmp_path / "own.json"))
    with megatron.writing(prefix, np.dtype("u1")) as writer:
        writer.add(np.arange(5000) % 200, [5000])
    assert plan(f"data.train={prefix}").samples
    Path(f"{prefix}.record.json").unlink()
    assert plan(f"data.train={prefix}").samples


@pytest.mark.slow
def test_the_record_of_a_token_file_on_s3_is_read(tmp_path):
    prefix = prepared(tmp_path, saved(bpe(), tmp_path / "own.json"))
    other = f"data.tokenizer={saved(swapped(), tmp_path / 'other.json')}"
    with s3_server(tmp_path, "bucket") as endpoint:
        address = f"s3://key:secret@bucket/tokens{{}}?endpoint_override={endpoint}&scheme=http&region=us-east-1"
        for ending in (".bin", ".idx"):
            Location.parse(prefix + ending).copy_to(Location.parse(address.format(ending)))
        assert plan({"data.train": address.format("")}, other).samples
        Location.parse(f"{prefix}.record.json").copy_to(Location.parse(address.format(".record.json")))
        with pytest.raises(InputError, match="not the tokenizer that made") as refusal:
            plan({"data.train": address.format("")}, other)
    assert "secret" not in str(refusal.value)


def test_a_prepare_that_fails_or_comes_second_leaves_the_earlier_files(tmp_path, monkeypatch):
    def files():
        return {path.name: path.read_bytes() for path in tmp_path.glob("tokens*") if path.suffix != ".lock"}

    def full_disk(writer):
        raise OSError("No space left on device")

    prefix = prepared(tmp_path, "bpe:280")
    before = files()
    assert sorted(before) == ["tokens.bin", "tokens.idx", "tokens.record.json", "tokens.tokenizer.json"]
    with FileLock(f"{prefix}.lock"), pytest.raises(InputError, match="Another process is writing"):
        prepared(tmp_path, "bpe:290")
    monkeypatch.setattr(megatron.Writer, "index", full_disk)
    with pytest.raises(RunFailed, match="No space left"):
        prepared(tmp_path, "bpe:290")
    assert files() == before


def test_a_run_and_its_model_refuse_another_tokenizer_in_every_command(train, tmp_path):
    own = saved(bpe(), tmp_path / "own.json")
    prefix = prepared(tmp_path, own)
    Path(f"{prefix}.record.json").unlink()
    options = [TINY_LM, {"data": {"train": prefix, "tokenizer": own}, "schedule.name": "constant"}]
    run = train(*options)
    before = run.files()
    shutil.copy(own, tmp_path / "moved.json")
    other = f"data.tokenizer={saved(swapped(), own)}"
    commands = [
        lambda: train(*options, "train.steps=6"),
        lambda: train(*options, "train.steps=6", f"train.branch_from={run.folder}", name="branch"),
        lambda: train(*options, f"train.init_from={run.folder}", name="tuned"),
        lambda: train(*options, f"train.init_from={run.folder / 'model'}", name="tuned"),
        lambda: train.evaluate(run.folder, other),
        lambda: open_task(str(run.folder / "model"), ["data.tokenizer=bytes"]),
        lambda: export(str(run.folder), str(tmp_path / "out"), [other], None),
    ]
    for command in commands:
        with pytest.raises(InputError, match="is not the tokenizer of"):
            command()
    assert run.files() == before and [path.name for path in train.storage.iterdir()] == ["run"]
    assert train(*options, "train.steps=5", f"data.tokenizer={tmp_path / 'moved.json'}").last_step == 5


def test_a_base_model_takes_an_extension_of_its_tokenizer_and_no_other(tmp_path):
    save_model(tmp_path / "base", "llama", vocab_size=320)
    save_tokenizer(tmp_path / "base")

    def start_with(made):
        layers = [{"data": TINY_LM["data"], "train.steps": 1}, f"train.init_from={tmp_path / 'base'}"]
        named = f"data.tokenizer={saved(made, tmp_path / 'named.json')}"
        return make_plan(training_config([*layers, named])).initial_weights()

    assert start_with(extended())
    with pytest.raises(InputError, match=r"is not the tokenizer of .*base: it splits text by other rules"):
        start_with(lowercasing())


def test_a_model_of_token_files_that_named_no_tokenizer_can_be_given_one(train, tmp_path):
    prefix = prepared(tmp_path, own := saved(bpe(), tmp_path / "own.json"))
    Path(f"{prefix}.record.json").unlink()
    run = train(TINY_LM, f"data.train={prefix}", "model.config.vocab_size=300", "train.steps=1")
    assert not list((run.folder / "model").glob("tokenizer*"))
    with pytest.raises(InputError, match="has no tokenizer"):
        raynpu.generate(run.folder, "Order")
    assert raynpu.generate(run.folder, "Order", f"data.tokenizer={own}", "cluster.device=cpu", max_tokens=1)


def test_a_model_folder_that_lacks_its_tokenizer_is_not_fed_bytes(train, tmp_path):
    save_model(base := tmp_path / "base", "llama", vocab_size=32_000)
    commands = [
        lambda: train({"data": TINY_LM["data"], "train.steps": 1}, f"train.init_from={base}"),
        lambda: train.evaluate(base, {"data": TINY_LM["data"]}),
        lambda: raynpu.generate(base, "Order", "data.seq_len=8"),
    ]
    for command in commands:
        with pytest.raises(InputError, match="32,000 embeddings and no tokenizer"):
            command()
    assert raynpu.generate(base, "Order", "data.seq_len=8", "data.tokenizer=bytes", "cluster.device=cpu", max_tokens=1)
