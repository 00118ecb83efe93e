"""Committing, damage and retention."""

import json

import pytest

from raynpu import InputError, RunFailed
from raynpu.checkpoint.lookup import find_checkpoint
from tests.support.accidents import flip_a_bit
from tests.support.runs import TOY, largest_difference

EVERY_TWO = {"checkpoint": {"every": 2, "keep": 3}, "schedule.name": "constant", "eval.enabled": False}


def edit_manifest(folder, edit):
    manifest = json.loads((folder / "manifest.json").read_text())
    edit(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


DAMAGE = {
    "does not match its checksum": flip_a_bit,
    "bytes instead of": lambda folder: max(folder.glob("*.safetensors")).write_bytes(b"short"),
    "is missing": lambda folder: min(folder.glob("*.safetensors")).unlink(),
    "half-written": lambda folder: (folder / "manifest.json").unlink(),
    "unreadable": lambda folder: (folder / "manifest.json").write_text('{"format_version": 1, "st'),
    "a piece of model/embed.weight is missing": lambda folder: edit_manifest(
        folder, lambda manifest: manifest["tensors"]["model/embed.weight"]["pieces"].pop()
    ),
    "should match pattern": lambda folder: edit_manifest(
        folder, lambda manifest: manifest["files"][0].update(name="../elsewhere.safetensors")
    ),
}


@pytest.fixture(scope="module")
def undisturbed(module_train):
    return module_train(TOY, EVERY_TWO, workers=2)


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_damaged_checkpoint_is_skipped_with_a_warning(train, undisturbed, capsys, reason):
    run = train(TOY, EVERY_TWO, "train.steps=6", workers=2)
    DAMAGE[reason](run.checkpoint(6))
    train(TOY, EVERY_TWO, workers=2)
    assert reason in capsys.readouterr().err
    assert [event["step"] for event in run.events("checkpoint_skipped") + run.events("resumed")] == [6, 4]
    assert run.checkpoints() == [6, 8, 10] and len(list(run.checkpoint(6).iterdir())) == 3
    assert largest_difference(run.tensors(), undisturbed.tensors()) == 0


def test_a_finished_run_whose_last_checkpoint_is_damaged_makes_it_again(train, undisturbed):
    flip_a_bit(train(TOY, EVERY_TWO, workers=2).checkpoint(10))
    assert largest_difference(train(TOY, EVERY_TWO, workers=2).tensors(), undisturbed.tensors()) == 0


def test_damaged_checkpoints_do_not_count_towards_those_kept(train):
    run = train(TOY, EVERY_TWO)
    flip_a_bit(run.checkpoint(8))
    flip_a_bit(run.checkpoint(10))
    train(TOY, EVERY_TWO, "train.steps=7", "checkpoint.keep=2")
    assert run.checkpoints() == [6, 7, 8, 10]


def test_a_source_whose_newest_checkpoint_is_damaged_says_so(train, caplog):
    run = train(TOY, EVERY_TWO)
    DAMAGE["bytes instead of"](run.checkpoint(10))
    assert find_checkpoint(str(run.folder)).path == str(run.checkpoint(8)) and "step-00000010 is damaged" in caplog.text


def test_a_newer_format_is_refused_and_left_alone(train):
    run = train(TOY)
    edit_manifest(run.checkpoint(), lambda manifest: manifest.update(format_version=5))
    with pytest.raises(InputError, match="format version 5, from a newer raynpu"):
        train(TOY, "train.steps=20")
    assert run.checkpoints() == [10]


def test_retention_keeps_the_newest_the_named_and_the_best(train):
    diverging = {"optimizer": {"name": "sgd", "lr": 300}, "schedule.warmup_steps": 100, "train.grad_clip": None}
    run = train(TOY, diverging, {"train.steps": 12, "eval.every": 1, "checkpoint": {"every": 1, "keep": 2, "at": [9]}})
    losses = run.curve("val/loss")
    best = min(losses, key=losses.get)
    assert best < 9
    assert run.checkpoints() == [best, 9, 11, 12]
    assert find_checkpoint(f"{run.folder}@best").path == str(run.checkpoint(best))
    assert find_checkpoint(str(run.folder)).path == str(run.checkpoint(12))


def test_checkpoints_by_the_clock(train):
    options = {"checkpoint": {"every": None, "every_minutes": 0.001, "keep": None}, "data.step_s": 0.07}
    assert train(TOY, options, workers=2).checkpoints() == list(range(1, 11))


def test_a_background_save_holds_the_state_of_its_own_step(train):
    options = [TOY, {"checkpoint": {"every": 1, "keep": None}, "model.width": 301}]
    blocking = train(*options, "checkpoint.background=false", name="blocking", workers=2)
    run = train(*options, workers=2)
    assert all(largest_difference(run.tensors(step), blocking.tensors(step)) == 0 for step in range(1, 11))


def test_a_write_error_is_reported_and_loses_nothing_saved(train, undisturbed):
    full_from_step_5 = {"data.faults": [{"kind": "full_disk", "at": 5, "rank": 1}], "checkpoint.background": False}
    with pytest.raises(RunFailed, match=r"step 10 could not be saved.*resume from step 4"):
        train(TOY, EVERY_TWO, full_from_step_5, "checkpoint.keep=1", workers=2)
    run = train.run()
    assert [event["step"] for event in run.events("checkpoint_failed")] == [6, 8, 10]
    assert "File too large" in run.events("checkpoint_failed")[0]["text"]
    assert [path.name for path in (run.folder / "checkpoints").iterdir()] == ["step-00000004"]
    assert run.result["status"] == "failed"
    assert largest_difference(train(TOY, EVERY_TWO, "data.faults=[]", workers=2).tensors(), undisturbed.tensors()) == 0


def test_a_checkpoint_holds_no_pickle(undisturbed):
    assert sorted(path.suffix for path in undisturbed.checkpoint().iterdir()) == [
        ".json",
        ".safetensors",
        ".safetensors",
    ]
