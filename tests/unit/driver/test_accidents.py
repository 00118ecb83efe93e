"""Nothing is deleted or overwritten on a guess: one accident at a time."""

import errno
import json
import shutil
import threading

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

from raynpu import InputError, RunFailed
from raynpu.data.order import sample_at
from raynpu.data.text.token_files import megatron
from raynpu.storage import Location
from tests.support import accidents
from tests.support.images import SMALL
from tests.support.runs import TINY_LM, TOY, kill_tree, largest_difference

EVERY_TWO = {"checkpoint": {"every": 2, "keep": 3}, "schedule.name": "constant"}
OFTEN = {"checkpoint.every": 5, "eval.enabled": False}
PACED = {"train.steps": 60, "data.step_s": 0.02, "checkpoint.every": 5}


@pytest.mark.parametrize(
    "damage", [accidents.add_a_byte, accidents.flip_a_bit, accidents.lose_the_manifest, shutil.rmtree]
)
@pytest.mark.thorough
def test_a_run_with_no_good_checkpoint_is_refused_and_can_be_repaired(train, tmp_path, damage):
    source = train(TOY, "train.steps=1", name="source")
    options = [TOY, EVERY_TWO, {"train.init_from": str(source.folder)}]
    run = train(*options)
    shutil.copytree(run.folder / "checkpoints", tmp_path / "good")
    for step in run.checkpoints():
        damage(run.checkpoint(step))
    before = run.files()
    with pytest.raises(InputError, match=r"(?s)none of its checkpoints opens.*step-00000010 is"):
        train(*options, "train.steps=20")
    assert {path.name for path, _ in run.files().items() ^ before.items()} <= {"events.jsonl"}
    shutil.copytree(tmp_path / "good", run.folder / "checkpoints", dirs_exist_ok=True)
    assert train(*options, "train.steps=12").events("resumed")[-1]["step"] == 10


def test_a_save_that_was_cut_short_is_no_checkpoint_and_is_cleared_away(train):
    (train.run().checkpoint(3)).mkdir(parents=True)
    (train.run().checkpoint(3) / "rank00000-dead.safetensors").write_bytes(b"half")
    run = train(TOY, EVERY_TWO)
    assert min(run.curve()) == 1 and not run.checkpoint(3).exists()


def test_what_was_pinned_stays_pinned(train):
    options = [TOY, {"checkpoint": {"every": 5, "keep": 1}, "eval.enabled": False}]
    run = train(*options, "checkpoint.at=[3,7]")
    # An earlier release wrote no such file, and its manifests tell.
    (run.folder / "pinned_steps.json").unlink()
    train(*options, "train.steps=15", "checkpoint.at=[10,12]")
    assert train(*options, "train.steps=20").checkpoints() == [3, 7, 10, 12, 20]
    assert train(*options, "train.steps=25").checkpoints() == [3, 7, 10, 12, 25]
    (run.folder / "pinned_steps.json").write_text("")
    with pytest.raises(InputError, match=r"pinned_steps\.json is damaged"):
        train(*options, "train.steps=30")


def with_a_spike_at(step, *layers):
    data = {"samples": 400, "poison": sample_at(7 * (step - 1), 400, 0), "step_s": 0.02}
    guard = {"enabled": True, "window": 5, "skip": 5}
    saves = {"every": 10, "keep": 1, "at": [2], "background": False}
    base = {"data": data, "recovery.spike_guard": guard, "checkpoint": saves, "train.steps": 35, "eval.enabled": False}
    return [TOY, base, {"optimizer.name": "sgd", "schedule.name": "constant"}, *layers]


class TestASpikeThreeStepsAfterASave:
    def rollback(self, run):
        return run.events("resumed")[-1]["step"], run.events("rolled_back")[0]["skipped"]

    def test_it_costs_at_most_two_intervals(self, train):
        assert self.rollback(train(*with_a_spike_at(33))) == (20, [29, 33])

    def test_it_spares_a_pinned_checkpoint(self, train):
        run = train(*with_a_spike_at(33, "checkpoint.at=[2,30]"))
        assert self.rollback(run) == (30, [31, 33]) and 30 in run.checkpoints()

    def test_it_does_not_go_back_across_checkpoints_that_are_gone(self, train):
        train(*with_a_spike_at(33, "train.steps=30", "recovery.spike_guard.skip=1"))
        assert self.rollback(train(*with_a_spike_at(33))) == (30, [31, 33])

    def test_it_keeps_the_last_good_checkpoint_if_the_earlier_one_is_damaged(self, train):
        accidents.flip_a_bit(train(*with_a_spike_at(33, "train.steps=30")).checkpoint(20))
        assert self.rollback(train(*with_a_spike_at(33))) == (30, [31, 33])

    def test_a_damaged_list_of_skipped_steps_is_named_and_worked_out_again(self, train, capsys):
        run = train(*with_a_spike_at(33))
        ending = run.tensors()
        (run.folder / "skipped_steps.json").write_text("")
        accidents.add_a_byte(run.checkpoint(35))
        assert largest_difference(train(*with_a_spike_at(33)).tensors(), ending) == 0
        assert "skipped_steps.json is damaged" in capsys.readouterr().err and len(run.events("rolled_back")) == 1


@pytest.mark.parametrize("ended", [True, False], ids=["the other has ended", "the other still runs"])
def test_a_driver_that_wakes_after_a_takeover_writes_nothing(train, monkeypatch, ended):
    run = train.run()
    left = []
    accidents.at_step(monkeypatch, 12, lambda: left.append(accidents.take_over(run, ended)))
    with pytest.raises(RunFailed, match=r"has taken the run .* over"):
        train(TOY, PACED, "train.steps=300", "checkpoint.every=2", workers=2)
    assert run.files() == left[0] and (run.folder / "lease.json").exists() != ended


def exported_step(run):
    return json.loads((run.folder / "model/raynpu.json").read_text())["step"]


def test_an_export_that_meets_a_full_disk_fails_the_job_and_is_made_by_the_next(train, monkeypatch):
    run = train(TOY)
    usual = Location._write_local
    (run.folder / "model/README.md").write_text("Ours.")

    def write(file, *arguments):
        if file.name == "model.safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")
        usual(file, *arguments)

    with monkeypatch.context() as patch, pytest.raises(RunFailed, match=r"No space left.*again to export"):
        patch.setattr(Location, "_write_local", write)
        train(TOY, "train.steps=20")
    assert not (run.folder / "model").exists() and (run.folder / "model-step-00000010/model.safetensors").exists()
    train(TOY, "train.steps=20")
    assert load_file(run.folder / "model/model.safetensors")["hidden.weight"].equal(run.weights(20)["hidden.weight"])
    assert [path.name for path in (run.folder / "model-step-00000010").iterdir()] == ["README.md"]


def test_a_finished_run_with_a_stale_or_missing_model_exports_it_again(train, tmp_path):
    shutil.copytree(train(TOY).folder / "model", tmp_path / "old")
    run = train(TOY, "train.steps=20")
    shutil.copytree(tmp_path / "old", run.folder / "model", dirs_exist_ok=True)
    assert exported_step(train(TOY, "train.steps=20")) == 20
    shutil.rmtree(run.folder / "model")
    assert exported_step(train(TOY, "train.steps=20")) == 20 and len(run.events("job_started")) == 2


@pytest.mark.thorough
def test_a_storage_that_is_away_for_a_while_gets_nothing_meanwhile_and_loses_nothing(train, tmp_path, monkeypatch):
    found = []
    away = tmp_path / "unmounted"

    def come_back():
        found.extend(train.storage.iterdir())
        away.replace(train.storage)

    def go_away():
        train.storage.rename(away)
        train.storage.mkdir()
        threading.Timer(3, come_back).start()

    accidents.at_step(monkeypatch, 12, go_away)
    run = train(TOY, PACED, "log.tensorboard=true", "checkpoint.keep=null", workers=2)
    assert found == [] and sorted(run.curve()) == list(range(1, 61)) and run.checkpoints() == list(range(5, 61, 5))


def test_a_run_folder_that_is_removed_is_not_made_anew(train, tmp_path, monkeypatch):
    accidents.at_step(monkeypatch, 12, lambda: train.run().folder.rename(tmp_path / "trash"))
    with pytest.raises(RunFailed, match=r"has vanished.*storage_timeout_s=1 s"):
        train(TOY, PACED, "recovery.storage_timeout_s=1", "log.tensorboard=true", workers=2)
    assert list(train.storage.iterdir()) == []


def test_a_disk_that_stays_full_stops_the_run(train):
    full = {"data.faults": [{"kind": "full_disk", "at": 7}], "checkpoint.background": False, "train.steps": 5000}
    with pytest.raises(RunFailed, match=r"step 20 could not be saved.*max_failed_saves=3 in a row.*from step 5\."):
        train(TOY, PACED, full)
    assert train.run().last_step < 5000


def test_a_run_that_ends_before_a_damaged_checkpoint_has_the_metrics_of_its_last_step(train):
    options = [TOY, EVERY_TWO, {"eval.every": 2}]
    run = train(*options)
    accidents.flip_a_bit(run.checkpoint(10))
    result = train(*options, "train.steps=8").returned
    assert (result.step, run.result["best"]["step"], exported_step(run), result.history.index.max()) == (8, 8, 8, 8)
    assert [result.metrics[name] for name in ("train/loss", "val/loss")] == [run.curve()[8], run.curve("val/loss")[8]]
    assert (run.folder / "model-step-00000010/model.safetensors").exists()


class TestDataThatChanges:
    def test_a_corpus_that_grows_does_not_reach_a_restarted_rank_and_is_named_to_the_next_job(
        self, train, tmp_path, monkeypatch
    ):
        corpus = tmp_path / "corpus.txt"
        corpus.write_text("".join(f"{number * number} " for number in range(900)))
        options = [TINY_LM, OFTEN, {"data.train": str(corpus), "train.steps": 100}]
        whole = train(*options, name="whole")

        def grow_and_lose_a_rank():
            corpus.write_text(corpus.read_text() + "more " * 100)
            kill_tree(train.run().worker_pid(0))

        accidents.at_step(monkeypatch, 7, grow_and_lose_a_rank)
        run = train(*options)
        assert run.events("failure") and largest_difference(run.tensors(), whole.tensors()) == 0
        with pytest.raises(InputError, match=r"corpus\.txt holds other data"):
            train(*options, "train.steps=200")

    def test_a_token_file_that_is_overwritten_stops_the_job_and_the_next(self, train, tmp_path, monkeypatch):
        with megatron.writing(str(tmp_path / "tokens"), np.dtype("u1")) as writer:
            writer.add(np.arange(1_000_000) % 251, [1_000_000])

        def change_one_token():
            with open(tmp_path / "tokens.bin", "r+b") as file:
                file.seek(5000)
                file.write(b"\xff")

        accidents.at_step(monkeypatch, 12, change_one_token)
        options = [TINY_LM, OFTEN, {"data.train": str(tmp_path / "tokens"), "train.steps": 5000}]
        with pytest.raises(RunFailed, match=r"tokens\.bin has changed"):
            train(*options)
        with pytest.raises(InputError, match="tokens holds other data"):
            train(*options)

    def test_a_mask_that_is_redrawn_stops_the_job_and_the_next(self, train, tmp_path, monkeypatch):
        for kind, mode in (("images", "RGB"), ("masks", "L")):
            (tmp_path / kind).mkdir()
            for index in range(40):
                Image.new(mode, (64, 64), index % 2).save(tmp_path / kind / f"{index:02d}.png")
        data = {"layout": "folders", "classes": 2, "train": {k: str(tmp_path / k) for k in ("images", "masks")}}

        def redraw():
            Image.new("L", (64, 64), 0).save(tmp_path / "new.png")
            (tmp_path / "new.png").replace(tmp_path / "masks/01.png")

        accidents.at_step(monkeypatch, 4, redraw)
        options = [SMALL, {"data": data, "train.steps": 50, "checkpoint.every": 1}]
        with pytest.raises(RunFailed, match=r"masks/01\.png has changed"):
            train(*options)
        with pytest.raises(InputError, match="holds other data"):
            train(*options)
