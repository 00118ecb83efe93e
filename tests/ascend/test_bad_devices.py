"""Devices that go bad, on an emulated machine with four NPUs whose node process all of these tests share."""

import json
import os
import re
import socket
import sys

import psutil
import pytest

from raynpu import RunFailed
from raynpu.accelerators.npu.software_checks import check_devices_open
from raynpu.data.order import sample_at
from tests import emulator
from tests.accidents import at_step
from tests.runs import TOY, SharedSpawner, Trainer, descendants, largest_difference, run_raynpu, wait_until
from tests.test_recovery import faults

pytestmark = pytest.mark.slow
BASE = [TOY, {"engine.precision": "fp32", "model.dropout": 0.2, "data.step_s": 0.02, "eval.enabled": False}]
BASE.append({"train.steps": 16, "checkpoint.every": 0, "recovery.snapshot_every": 2})


@pytest.fixture(scope="module")
def machine(isolated_environment, tmp_path_factory):
    state = tmp_path_factory.mktemp("machine")
    spawner = SharedSpawner("npu", emulator.environment(4) | {"EMULATED_NPU_STATE": str(state)}, models=False)
    spawner.state = state
    yield spawner
    spawner.end()


@pytest.fixture
def train(machine, tmp_path):
    trainer = Trainer(machine, tmp_path / "runs")
    trainer.devices = 4
    yield trainer
    for fault in machine.state.iterdir():
        fault.unlink()


@pytest.fixture(scope="module")
def undisturbed(machine, tmp_path_factory):
    return Trainer(machine, tmp_path_factory.mktemp("runs"))(*BASE, workers=2)


def spoil(machine, fault, device):
    (machine.state / f"EMULATED_NPU_{fault}_DEVICE").write_text(str(device))


def excluded(run):
    return [(event["node"], event["device"]) for event in run.events("excluded")]


def last_devices(run, workers=2):
    return sorted(event["device_id"] for event in run.events("worker_started")[-workers:])


def test_a_chip_that_breaks_in_mid_run_is_replaced_by_a_spare(train, machine, undisturbed, monkeypatch):
    at_step(monkeypatch, 5, lambda: spoil(machine, "BROKEN", 1))
    run = train(*BASE, workers=2)
    assert excluded(run) == [(socket.gethostname(), "1")] and "EZ9999" in run.events("excluded")[0]["reason"]
    assert len(run.events("failure")) == 2 and last_devices(run) == ["0", "2"]
    assert largest_difference(run.tensors(), undisturbed.tensors()) == 0 and run.curve() == undisturbed.curve()
    status = json.loads(run_raynpu("status", run.folder, "--json").stdout)
    assert [(place["device"], place["proven"]) for place in status["excluded"]] == [("1", True)]
    assert [restart["cause"] for restart in status["restarts"]] == ["error", "error"]


@pytest.mark.parametrize(
    ("fault", "device", "said"),
    [
        ("DEAD", 0, "no progress in opening its device"),
        ("GONE", 0, "has vanished"),
        ("WRONG", 1, "known product wrong"),
        ("CORRUPT", 1, "sum of known values"),
    ],
)
def test_a_chip_that_fails_its_check_never_trains(train, machine, undisturbed, fault, device, said):
    spoil(machine, fault, device)
    run = train(*BASE, {"recovery.device_timeout_s": 3 if fault == "DEAD" else 60}, workers=2)
    assert excluded(run) == [(socket.gethostname(), str(device))] and said in run.events("excluded")[0]["reason"]
    assert len(run.events("failure")) == 1 and last_devices(run) == [str(1 - device), "2"]
    assert largest_difference(run.tensors(), undisturbed.tensors()) == 0


def test_a_check_that_every_device_fails_excludes_none(train, machine):
    spoil(machine, "WRONG", "0,1,2,3")
    with pytest.raises(RunFailed, match="known product wrong"):
        train(*BASE, workers=2)
    assert not train.run().events("excluded")


@pytest.mark.thorough
def test_a_run_that_takes_every_device_goes_on_with_fewer(train, machine):
    spoil(machine, "CORRUPT", 2)
    run = train(*BASE, workers="auto")
    assert excluded(run) == [(socket.gethostname(), "2")] and last_devices(run, 3) == ["0", "1", "3"]


@pytest.mark.parametrize(("fault", "said"), [("WRONG", "no spare device"), ("BROKEN", "same way")])
def test_without_a_spare_the_job_stores_its_snapshot_and_leaves_a_report(
    train, machine, tmp_path, monkeypatch, fault, said
):
    train.devices = 2
    at_step(monkeypatch, 5, lambda: spoil(machine, fault, 1))
    with pytest.raises(RunFailed, match=rf"(?s)npu 1\) failed.*plog-\d+.*{said}.*resume from step \d+.*failure-report"):
        train(*BASE, faults({"kind": "kill", "at": 12, "once": str(tmp_path / "struck")}), workers=2)
    run = train.run()
    assert run.checkpoints()[-1] >= 4 and run.result["status"] == "failed"
    report = (run.folder / "failure-report.txt").read_text()
    assert run.events("failure")[0]["text"] in report and report.count("CANN's log is") == 2
    assert "== Stack of rank 0\n" in report and "== Stack of rank 1\n" in report and "None: the process" not in report


@pytest.mark.parametrize("workers", [2, pytest.param(4, marks=pytest.mark.thorough)])
def test_a_bug_that_follows_the_data_excludes_nothing(train, workers):
    data = {"samples": 200, "poison": sample_at(7 * 6 + 6, 200, 0), "poison_raises": True}
    with pytest.raises(RunFailed, match=r"(?s)at step 7: RuntimeError: the toy chokes.*in the same way"):
        train(*BASE, {"data": data}, workers=workers)
    run, has_spare = train.run(), workers < 4
    assert not run.events("excluded") and len(run.events("failure")) == 2 + has_spare
    assert len(run.events("suspected")) == len(run.events("readmitted")) == has_spare


def test_a_killed_rank_is_replaced_by_a_process_that_stood_by(train, machine, undisturbed, monkeypatch):
    present = []

    def kill_rank_1():
        wait_until(lambda: len(descendants(machine.process.pid)) == 5, "the standbys")
        present.extend(process.pid for process in descendants(machine.process.pid))
        assert len(train.run().events("worker_started")) == 2
        psutil.Process(train.run().worker_pid(1)).kill()

    at_step(monkeypatch, 3, kill_rank_1)
    run = train(*BASE, "data.step_s=0.1", workers=2)
    pids = [event["pid"] for event in run.events("worker_started")]
    assert len(set(pids)) == 4 and set(pids) < set(present) and not run.events("suspected")
    assert largest_difference(run.tensors(), undisturbed.tensors()) == 0


@pytest.mark.thorough
def test_a_killed_ranks_chip_is_waited_for_while_it_is_busy(undisturbed, tmp_path):
    env = emulator.environment(2) | {"EMULATED_NPU_STATE": str(tmp_path), "EMULATED_NPU_BUSY_S": "4"}
    spawner = SharedSpawner("npu", env, models=False)
    try:
        kill = faults({"kind": "kill", "at": 8, "once": str(tmp_path / "struck")})
        run = Trainer(spawner, tmp_path / "runs")(*BASE, kill, "recovery.max_failures=1", workers=2)
    finally:
        spawner.end()
    (failure,), (resumed,) = run.events("failure"), run.events("resumed")
    assert resumed["time"] - failure["time"] > 3 and not run.events("excluded")
    assert largest_difference(run.tensors(), undisturbed.tensors()) == 0


@pytest.mark.thorough
def test_doctor_opens_each_device(monkeypatch):
    faulty = {"ASCEND_RT_VISIBLE_DEVICES": "2,5", "EMULATED_NPU_WRONG_DEVICE": "5"}
    for name, value in (emulator.environment() | faulty).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("sys.path", [*os.environ["PYTHONPATH"].split(os.pathsep), *sys.path])
    check = check_devices_open(timeout_s=120)
    assert check.status == "fail" and re.fullmatch("device 5: [^;]*product came out wrong", check.detail)
