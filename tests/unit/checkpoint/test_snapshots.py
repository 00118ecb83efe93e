"""Snapshots in memory, on local ranks."""

import io
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from raynpu import RunFailed
from raynpu.checkpoint.snapshots import segments, transfer, writer
from raynpu.checkpoint.snapshots.segments import Segment, SegmentFolder, SnapshotPlan, clear_abandoned, new_folder_name
from raynpu.distributed.tensor_shard import TensorShard
from raynpu.driver.snapshots import Snapshots
from tests.support.accidents import add_a_byte, at_step
from tests.support.runs import ENGINES, TOY, largest_difference, segment_folders, wait_until
from tests.unit.driver.test_recovery import faults

BASE = [
    TOY,
    {"train": {"steps": 14, "ema_decay": 0.9}, "model.dropout": 0.2, "recovery.snapshot_every": 4},
    {"checkpoint": {"every": 5, "background": False, "keep": None}, "data.step_s": 0.02},
]


def kill(tmp_path, at=10, rank=1):
    return faults({"kind": "kill", "at": at, "rank": rank, "once": str(tmp_path / f"struck-{at}")})


def resumes(run):
    return [(event["step"], event["source"]) for event in run.events("resumed")]


@pytest.fixture(scope="module")
def undisturbed(module_train):
    return module_train(*BASE, workers=2)


@pytest.mark.parametrize("engine", ["ddp", "zero2", pytest.param("fsdp", marks=pytest.mark.thorough)])
def test_a_run_goes_on_from_its_snapshot_which_is_also_stored(train, tmp_path, engine):
    whole = train(*BASE, ENGINES[engine], "checkpoint.at=[8]", name="whole", workers=2)
    run = train(*BASE, ENGINES[engine], kill(tmp_path), workers=2)
    assert resumes(run) == [(8, "memory")] and run.checkpoints() == [5, 8, 10, 14]
    assert (
        largest_difference(run.tensors(), whole.tensors()) == largest_difference(run.tensors(8), whole.tensors(8)) == 0
    )
    assert run.curve() == whole.curve()


def test_a_second_failure_before_the_next_snapshot_loses_nothing_more(train, undisturbed, tmp_path):
    once = [
        {"kind": "kill", "at": 10, "once": str(tmp_path / "a")},
        {"kind": "kill", "at": 1, "once": str(tmp_path / "b")},
    ]
    (tmp_path / "b").touch()
    with pytest.MonkeyPatch.context() as patch:
        at_step(patch, 7, (tmp_path / "b").unlink)
        run = train(*BASE, faults(*once), workers=2)
    assert [step for step, _ in resumes(run)] == [8, 8]
    assert largest_difference(run.tensors(), undisturbed.tensors()) == 0


def test_a_pinned_checkpoint_that_a_failure_cut_short_is_saved_again(train, undisturbed, tmp_path):
    slow = {"kind": "slow_disk", "at": 6, "rank": 1, "once": str(tmp_path / "slowed")}
    options = {"checkpoint": {"every": 0, "at": [6], "background": True}}
    run = train(*BASE, options, faults(slow, *kill(tmp_path, at=11)["data.faults"]), workers=2)
    assert resumes(run) == [(4, "memory")] and 6 in run.checkpoints()
    assert largest_difference(run.tensors(), undisturbed.tensors()) == 0


def test_a_snapshot_saves_a_run_whose_only_checkpoint_is_damaged(train, undisturbed, tmp_path, monkeypatch):
    at_step(monkeypatch, 7, lambda: (wait_until(train.run().checkpoints, "it"), add_a_byte(train.run().checkpoint())))
    run = train(*BASE, kill(tmp_path), workers=2)
    assert resumes(run) == [(8, "memory")] and largest_difference(run.tensors(), undisturbed.tensors()) == 0


def flip_bits(folder):
    for file in folder.iterdir():
        file.write_bytes(file.read_bytes()[:-1] + b"?")


@pytest.mark.parametrize("accident", [shutil.rmtree, flip_bits])
def test_a_snapshot_that_is_gone_or_damaged_is_neither_resumed_nor_stored(
    train, undisturbed, tmp_path, monkeypatch, accident
):
    find_and_store_newest = Snapshots.find_and_store_newest

    def after_the_accident(snapshots, **options):
        for folder in segment_folders(os.getpid()) if train.run().events("failure") else []:
            accident(folder)
        find_and_store_newest(snapshots, **options)

    monkeypatch.setattr(Snapshots, "find_and_store_newest", after_the_accident)
    run = train(*BASE, kill(tmp_path), workers=2)
    assert resumes(run) == [(5, "storage")] and run.checkpoints() == [5, 10, 14]
    assert largest_difference(run.tensors(), undisturbed.tensors()) == 0


def test_a_job_that_fails_for_good_stores_its_snapshot_and_leaves_no_segment(train, undisturbed, tmp_path, monkeypatch):
    seen = {}
    at_step(monkeypatch, 7, lambda: seen.update({f: os.listdir(f) for f in segment_folders(os.getpid())}))
    with pytest.raises(RunFailed, match="resume from step 8"):
        train(*BASE, kill(tmp_path), "recovery.max_failures=0", workers=2)
    ((folder, files),) = seen.items()
    assert files and not folder.exists()
    run = train(*BASE, workers=2)
    assert resumes(run) == [(8, "storage")] and largest_difference(run.tensors(), undisturbed.tensors()) == 0


def test_the_next_job_clears_what_sigkill_has_left_and_nothing_of_a_live_job():
    script = """
import sys, time
from raynpu.checkpoint.snapshots.segments import SegmentFolder
folder = SegmentFolder(sys.argv[1])
folder.hold()
(folder.path / "segment").touch()
time.sleep(600)
"""
    folder = SegmentFolder(new_folder_name())
    with subprocess.Popen([sys.executable, "-c", script, folder.path.name]) as job:
        try:
            wait_until((folder.path / "segment").exists, "the segment", job)
            clear_abandoned()
            assert (folder.path / "segment").exists()
        finally:
            job.kill()
    clear_abandoned()
    assert not folder.path.exists()


class TestOneRank:
    """The writer alone, on a clock that the test moves."""

    @pytest.fixture
    def rank(self, tmp_path, monkeypatch):
        monkeypatch.setattr(segments, "SHARED_MEMORY", tmp_path)
        clock = SimpleNamespace(now=0.0, thread_time=lambda: 0.0)
        clock.monotonic = lambda: clock.now
        monkeypatch.setattr(writer, "time", clock)
        info = SimpleNamespace(node="a", local_size=8)
        said = []
        slow = []
        world = SimpleNamespace(rank=0, info=info, accelerator=SimpleNamespace(kind="cpu"))
        plan = SnapshotPlan({"a": "folder"}, {}, None)
        snapshots = writer.SnapshotWriter(plan, None, "ab", world, None, said.append, lambda: slow.append(clock.now))
        yield SimpleNamespace(
            snapshots=snapshots, clock=clock, said=said, slow=slow, share=[TensorShard("w", (9,), torch.ones(9))]
        )
        snapshots.close()

    @pytest.mark.parametrize("cost_s", [0.02, 0.3, 5])
    def test_snapshots_take_at_most_a_hundredth_of_the_time(self, rank, cost_s):
        def slow_copy():
            rank.clock.now += cost_s
            return rank.share

        rank.snapshots.begin(rank.share)
        taken = []
        for step in range(1, 2000):
            rank.clock.now += 1
            if not rank.snapshots.must_skip(step):
                taken.append(rank.clock.now)
                rank.snapshots.take(step, slow_copy)
                rank.snapshots._wait()
        assert 0.005 < cost_s * (len(taken) - 1) / (taken[-1] - taken[0]) <= 0.01
        assert len(SegmentFolder("folder").segments()) == 2

    def test_the_copy_to_another_node_counts_as_a_cost(self, rank):
        def put(segment, file):
            rank.clock.now += 7

        rank.snapshots._send_copy = put
        rank.snapshots.take(1, lambda: rank.share)
        rank.snapshots._wait()
        rank.clock.now += 699
        assert rank.snapshots.must_skip(2)
        rank.clock.now += 2
        assert not rank.snapshots.must_skip(3)

    def test_a_snapshot_that_takes_new_memory_has_the_limit_of_slow_work(self, rank):
        rank.snapshots.begin(rank.share)
        grown = [*rank.share, TensorShard("moment", (9,), torch.ones(9))]
        for step, share in enumerate([rank.share] * 4 + [grown] * 3, 1):
            rank.clock.now = step
            rank.snapshots.take(step, lambda share=share: share)
            rank.snapshots._finishing.result()
        assert set(rank.slow) == {1, 2, 5, 6}

    def test_the_room_counts_pinned_blocks_as_powers_of_two_and_state_that_comes_later(self, rank, monkeypatch):
        monkeypatch.setattr(SegmentFolder, "room", lambda folder: 2**20)
        rank.snapshots._on_host = False
        rank.snapshots.begin(rank.share)
        assert not rank.said
        rank.snapshots.take(1, lambda: [TensorShard("w", (5 << 18,), torch.empty(5 << 18, device="meta"))])
        assert f"need {8 * (3 * 5 + 8)} MB" in rank.said[0]

    def test_where_memory_is_short_it_says_so_and_goes_without(self, rank, monkeypatch):
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**30))
        rank.snapshots.begin([TensorShard("w", (2**24,), torch.empty(2**24, device="meta"))])
        rank.clock.now = 1e9
        assert rank.snapshots.must_skip(1) and "without snapshots" in rank.said[0] and "need 1,536 MB" in rank.said[0]


def test_a_segment_goes_to_another_node_in_blocks_and_is_read_back_from_any_place(tmp_path, monkeypatch):
    def ask(folder, method, *arguments):
        return getattr(SegmentFolder(folder), method)(*arguments)

    monkeypatch.setattr(segments, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(transfer, "_BLOCK_BYTES", 4)
    # The third reuses the file of the first, which is longer.
    for step, content in enumerate([b"abcdefghijklm", b"nopq", b"0123456789"]):
        segment = Segment("ab", 0, step, len(content), "0" * 16)
        transfer.send_copy(ask, "folder", segment, io.BytesIO(content))
    assert sorted(held.step for held in SegmentFolder("folder").segments()) == [1, 2]
    file = transfer.open_remote(ask, "folder", segment)
    assert (file.seek(1), file.read(99), file.read(1)) == (1, b"123456789", b"")
    monkeypatch.setattr(SegmentFolder, "room", lambda folder: 15)
    with pytest.raises(OSError, match="memory is short"):
        transfer.send_copy(ask, "folder", segment._replace(rank=1), io.BytesIO(content))


def test_a_snapshot_resumes_on_fewer_workers(train, tmp_path, monkeypatch):
    options = [*BASE, {"checkpoint.every": 0, "model.dropout": 0}, ENGINES["fsdp"]]
    train.devices = 4
    alone = train(*options, name="alone")
    launchers = []
    usual = train.launcher
    train.launcher = lambda config: launchers.append(usual(config)) or launchers[0]
    at_step(monkeypatch, 2, lambda: launchers[0]._pool.pop(0))
    run = train(*options, kill(tmp_path, rank=3), workers="auto")
    assert resumes(run) == [(8, "memory")] and run.events("worker_started")[-1]["workers"] == 3
    assert largest_difference(run.tensors(), alone.tensors()) < 1e-5
