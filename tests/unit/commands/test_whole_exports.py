"""An export is whole or absent."""

import errno
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file

from raynpu import InputError, RunFailed
from raynpu.checkpoint.index import Entry, Run
from raynpu.checkpoint.manifest import Progress, build_manifest
from raynpu.checkpoint.shards import read_weights, write_shard
from raynpu.commands.export import export
from raynpu.models.spec import ModelSpec
from raynpu.run import lease
from raynpu.run.whole_folder import whole_folder
from raynpu.storage import Location
from tests.support.runs import TOY
from tests.support.services import s3_server

FILES = {"config.json": b"{}", "model.safetensors": b"weights", "tokenizer.json": b"tokens"}


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3"), "bucket") as endpoint:
        yield Location.parse(f"s3://key:secret@bucket/exports?endpoint_override={endpoint}&scheme=http&region=r")


@pytest.fixture(params=["new", "empty", "working directory", pytest.param("s3", marks=pytest.mark.slow)])
def target(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_S", 0.2)
    if request.param == "s3":
        return request.getfixturevalue("bucket") / tmp_path.name
    if request.param != "new":
        (tmp_path / "out").mkdir()
    if request.param == "working directory":
        monkeypatch.chdir(tmp_path / "out")
    return Location.parse(tmp_path / "out")


def fill(draft):
    for name, content in FILES.items():
        (draft / name).write_bytes(content)


def write(target):
    with whole_folder(target) as draft:
        fill(draft)


def assert_is_whole(target):
    assert {name: (target / name).read() for name in target.sizes()} == FILES
    assert not target.is_local or list(target.parent.sizes()) == ["out"]


def test_of_two_exports_at_once_one_is_refused(target):
    with whole_folder(target) as draft:
        fill(draft)
        with ThreadPoolExecutor() as pool, pytest.raises(InputError, match="Another export is writing"):
            pool.submit(write, target).result()
    assert_is_whole(target)


def test_a_full_disk_leaves_nothing(target):
    with pytest.raises(RunFailed, match="No space left"), whole_folder(target) as draft:
        fill(draft)
        raise OSError(errno.ENOSPC, "No space left on device")
    assert not target.sizes()
    write(target)
    assert_is_whole(target)


@pytest.mark.parametrize("target", ["new", "empty", "working directory"], indirect=True)
def test_a_killed_export_does_not_load_and_is_made_again(target):
    rename = os.rename

    def die_before_the_last_step(source, destination):
        if os.path.basename(destination) in ("out", "config.json"):
            os.kill(os.getpid(), signal.SIGKILL)
        rename(source, destination)

    if not (child := os.fork()):
        with ExitStack() as stack:
            stack.callback(os._exit, 0)
            os.rename = die_before_the_last_step
            write(target)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL and "config.json" not in target.sizes()
    write(target)
    assert_is_whole(target)


def test_a_folder_with_the_users_own_file_is_left_alone(target):
    (target / "notes.txt").write([b"mine"])
    with pytest.raises(InputError, match="not an empty folder"):
        write(target)
    assert list(target.sizes()) == ["notes.txt"]


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("cannot allocate")], ids=["memory", "runtime"])
def test_a_closing_export_that_fails_fails_the_job_and_the_next_one_makes_it(train, monkeypatch, tmp_path, error):
    def fail(spec, weights, folder, dtype):
        (folder / "model.safetensors").write_bytes(b"half")
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(ModelSpec, "export", fail)
        with pytest.raises(RunFailed, match=r"(MemoryError|cannot allocate)\. .*again to export"):
            train(TOY, "train.steps=2")
        with pytest.raises(type(error)):
            export(str(train.run().folder), str(tmp_path / "out"), [{"task": TOY["task"]}], None)
    assert train.run().result["status"] == "failed" and not (train.run().folder / "model").exists()
    assert os.listdir(tmp_path) == ["runs"]
    run = train(TOY, "train.steps=2")
    assert run.result["status"] == "finished"
    assert load_file(run.folder / "model/model.safetensors")["hidden.weight"].equal(run.weights()["hidden.weight"])


def test_reading_the_weights_opens_each_shard_once(tmp_path, monkeypatch):
    ranks = 300
    folder = Location.parse(tmp_path)
    weights = {name: torch.randn(ranks) for name in ("a", "b", "c")}
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    files = [
        write_shard(folder / f"{rank}.safetensors", {f"model/{n}": w[rank : rank + 1] for n, w in weights.items()})
        for rank in range(ranks)
    ]
    index = {f"model/{name}": Entry((ranks,), "F32", 1, [Run(0, 0, ranks, ranks)]) for name in weights}
    facts = {"step": 1, "progress": Progress(), "metrics": None, "score": None}
    manifest = build_manifest(index, files, **facts, identity={}, layout={}, config={}, versions={})
    opened = []
    monkeypatch.setattr(Location, "open_entry", lambda place, name: opened.append(name) or (place / name).open())
    read = read_weights(folder, manifest, verify=False)
    assert all(read[name].equal(weights[name]) for name in weights) and len(opened) == ranks
