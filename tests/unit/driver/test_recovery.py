"""Failures, hangs, stragglers and bad steps, on local ranks."""

import json

import psutil
import pytest

from raynpu import RunFailed
from raynpu.data.order import sample_at
from raynpu.driver.recovery.failure import failure_of_exit
from raynpu.launch.local import local_rank_info
from raynpu.launch.ray.errors import is_kill_for_memory, reason_of
from raynpu.training.messages import Exited
from tests.support.accidents import at_step
from tests.support.runs import ENGINES, TOY, is_alive, largest_difference, wait_until

# Without snapshots, so that the step which a run resumes from does not depend on the machine's speed.
BASE = [TOY, {"checkpoint": {"every": 3, "background": False}, "model.dropout": 0.2, "recovery.snapshot_every": 0}]


def faults(*given):
    return {"data.faults": list(given)}


@pytest.fixture(scope="module")
def undisturbed(module_train):
    return module_train(*BASE, workers=2)


@pytest.fixture
def once(tmp_path):
    return str(tmp_path / "struck")


@pytest.mark.parametrize(
    ("kind", "cause", "said"), [("kill", "killed", "SIGKILL"), ("raise", "error", "the toy broke")]
)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_failed_rank_is_named_and_the_run_recovers(train, undisturbed, once, kind, cause, said, rank):
    run = train(*BASE, faults({"kind": kind, "at": 8, "rank": rank, "once": once}), workers=2)
    (failure,) = run.events("failure")
    assert (failure["rank"], failure["cause"]) == (rank, cause) and said in failure["text"]
    assert [event["step"] for event in run.events("resumed")] == [6]
    assert largest_difference(run.tensors(), undisturbed.tensors()) == 0
    assert run.curve() == undisturbed.curve()


def test_goodput_counts_the_lost_steps_apart(train, once):
    options = {"data.step_s": 0.05, "checkpoint.every": 5}
    run = train(*BASE, options, faults({"kind": "kill", "at": 10, "once": once}), workers=2)
    seconds = run.result["seconds"]
    rows = [row for row in run.lines("metrics.jsonl") if "perf/step_s" in row]
    kept = sum(run.curve("perf/step_s").values())
    assert seconds["steps"] == pytest.approx(kept)
    assert seconds["lost_steps"] == pytest.approx(sum(row["perf/step_s"] for row in rows) - kept)
    assert min(seconds["lost_steps"], seconds["recovery"], seconds["startup"], seconds["checkpoints"]) > 0
    assert run.result["metrics"]["perf/goodput"] == pytest.approx(kept / sum(seconds.values()), rel=0.2)


@pytest.mark.parametrize(
    ("kind", "said"), [("memory", "(?s)Out of memory.*raynpu plan"), ("mistake", "wrongly written")]
)
def test_a_mistake_that_would_repeat_is_not_retried(train, kind, said):
    with pytest.raises(RunFailed, match=said) as caught:
        train(*BASE, faults({"kind": kind, "rank": 1}), "train.micro_batch_size=4", workers=2)
    assert "Connection" not in str(caught.value)
    assert len(train.run().events("worker_started")) == 2 and train.run().result["status"] == "failed"


def test_the_same_error_at_the_same_step_is_tried_only_twice(train):
    with pytest.raises(RunFailed, match=r"(?s)rank 1 .* failed at step 2: RuntimeError: the toy broke.*same way"):
        train(*BASE, faults({"kind": "raise", "at": 2, "rank": 1}), workers=2)
    assert len(train.run().events("failure")) == 2


def test_restarts_end_at_max_failures(train):
    with pytest.raises(RunFailed, match=r"recovery\.max_failures=1.*resume from step 6"):
        train(*BASE, faults({"kind": "kill", "at": 4}), "data.step_s=0.02", "recovery.max_failures=1", workers=2)


@pytest.mark.parametrize(("kind", "function"), [("hang", "sleep_for_good"), ("freeze", "strike")])
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.thorough
def test_a_stuck_rank_is_named_with_its_step_and_stack(train, undisturbed, capsys, once, kind, function, rank):
    stuck = faults({"kind": kind, "at": 5, "rank": rank, "once": once})
    run = train(*BASE, stuck, "recovery.hang_timeout_s=3", workers=2)
    (failure,) = run.events("failure")
    assert (failure["cause"], failure["rank"]) == ("hang", rank) and "The same goes" not in failure["text"]
    assert failure["step"] == 5 and function in failure["text"] and failure["node"] in failure["text"]
    assert failure["text"] in capsys.readouterr().err
    assert largest_difference(run.tensors(), undisturbed.tensors()) == 0


def test_a_hang_is_ended_while_the_drivers_storage_stalls(train, undisturbed, once, monkeypatch):
    def stall():
        ranks = [psutil.Process(train.run().worker_pid(rank)) for rank in (0, 1)]
        wait_until(lambda: not any(map(is_alive, ranks)), "the driver to end the ranks", timeout_s=60)

    at_step(monkeypatch, 1, stall)
    run = train(*BASE, faults({"kind": "hang", "at": 5, "once": once}), "recovery.hang_timeout_s=2", workers=2)
    assert [event["cause"] for event in run.events("failure")] == ["hang"]
    assert largest_difference(run.tensors(), undisturbed.tensors()) == 0


def test_a_worker_that_rays_memory_monitor_kills_is_reported_as_that_and_blames_no_device():
    from ray.exceptions import OutOfMemoryError
    from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError

    reason = reason_of(WorkerHealthCheckFailedError("A health check failed.", failure=OutOfMemoryError("Killed.")))
    exited = Exited(on_order=False, reason=reason, killed_for_memory=is_kill_for_memory(reason))
    failure = failure_of_exit(exited, local_rank_info("npu", 0, 1), 7)
    assert (failure.cause, failure.suspects) == ("memory", frozenset()) and "Ray's memory monitor" in failure.text


@pytest.mark.thorough
def test_a_slow_first_step_or_evaluation_is_no_hang(train):
    slow = {**faults({"kind": "slow", "seconds": 4, "rank": 1}), "data.eval_s": 4, "data.val_samples": 2}
    assert not train(*BASE, slow, "recovery.hang_timeout_s=2", workers=2).events("failure")


def test_a_worker_that_is_asked_to_stop_saves_and_comes_back(train, undisturbed, once):
    run = train(*BASE, faults({"kind": "stop", "at": 5, "rank": 1, "once": once}), "recovery.max_failures=0", workers=2)
    assert [event["step"] for event in run.events("resumed")] == [5]
    assert largest_difference(run.tensors(), undisturbed.tensors()) == 0


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_non_finite_gradient_on_one_rank_skips_the_update_on_all(train, engine, precision):
    options = [*BASE, ENGINES[engine], {"engine.precision": precision, "checkpoint": {"every": 1, "keep": None}}]
    run = train(*options, faults({"kind": "nan", "at": 4, "rank": 1}), "train.steps=4", workers=2)
    assert list(run.curve("train/skipped")) == [4]
    assert largest_difference(run.tensors(4), run.tensors(3)) == 0
    assert json.loads((run.checkpoint(4) / "manifest.json").read_text())["progress"]["updates"] == 3
    run = train(*options, faults({"kind": "nan", "at": 2, "rank": 0}), "train.steps=9", workers=2)
    assert sorted(run.curve("train/grad_norm")) == [1, 2, 3, 5, 7, 8, 9]


def test_persistent_non_finite_gradients_stop_the_run_and_replace_nothing(train):
    options = {"checkpoint": {"every": 1, "keep": 1}, "recovery.max_nonfinite_steps": 4, "data.step_s": 0.02}
    with pytest.raises(RunFailed, match="not finite for 4 steps in a row, from step 5 to step 8"):
        train(*BASE, options, faults({"kind": "nan", "at": 5, "until": 99}), workers=2)
    run = train.run()
    assert run.checkpoints()[-2:] == [3, 4] and len(run.events("worker_started")) == 2


def test_the_spike_guard_rolls_back_and_a_resume_repeats_it(train):
    data = {"samples": 200, "poison": sample_at(7 * 12, 200, 0)}
    guard = {"recovery.spike_guard": {"enabled": True, "window": 5, "skip": 2}, "checkpoint.keep": None}
    options = [*BASE, guard, {"data": data, "train.steps": 20, "optimizer.name": "sgd"}]
    run = train(*options, workers=2)
    assert [event["skipped"] for event in run.events("rolled_back")] == [[12, 13]]
    assert [event["step"] for event in run.events("resumed")] == [9]
    assert list(run.curve("train/skipped")) == [12, 13] and max(run.curve().values()) < 5
    ending = run.tensors()
    for step in (12, 15, 18, 20):
        (run.checkpoint(step) / "manifest.json").unlink()
    assert largest_difference(train(*options, workers=2).tensors(), ending) == 0
    assert len(run.events("rolled_back")) == 1


def test_the_wait_for_workers_is_visible_and_has_a_deadline(train):
    launcher = train.launcher(train.config(TOY, "cluster.wait_timeout_s=0.3"))
    said = []
    launcher.place_ranks = lambda: None
    launcher.shortage = lambda: "The job needs 8 NPU."
    with pytest.raises(RunFailed, match=r"cluster\.wait_timeout_s=0\.3 s\. The job needs 8 NPU"):
        launcher.await_ranks(said.append, lambda: False)
    assert len(said) == 1 and "Waiting for workers" in said[0]
