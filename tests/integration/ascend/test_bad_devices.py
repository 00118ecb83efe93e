"""Devices that go bad, on an emulated machine with four NPUs which all of these tests share."""

import json
import os
import re
import socket
import sys
from contextlib import closing

import pytest

from raynpu import InputError, RunFailed
from raynpu.accelerators.check import Check
from raynpu.accelerators.npu.node_checks import versions
from raynpu.accelerators.npu.ports import PortClaim
from raynpu.accelerators.npu.software_checks import check_devices_open
from raynpu.data.order import sample_at
from raynpu.diagnostics.doctor import _Findings, run_doctor_checks
from raynpu.launch.bad_devices import BadDevices
from tests import emulator
from tests.support.accidents import at_step
from tests.support.fork_server import ForkServer
from tests.support.runs import TOY, Trainer, largest_difference, run_raynpu
from tests.toy import ToyTask
from tests.unit.driver.test_recovery import faults
from tests.unit.training.test_ranks_together import is_rank

pytestmark = pytest.mark.slow
BASE = [TOY, {"engine.precision": "fp32", "model.dropout": 0.2, "data.step_s": 0.02, "eval.enabled": False}]
BASE.append({"train.steps": 16, "checkpoint.every": 0, "recovery.snapshot_every": 2})


@pytest.fixture(scope="module")
def machine(isolated_environment, tmp_path_factory):
    state = tmp_path_factory.mktemp("machine")
    forks = ForkServer("npu", emulator.environment(4) | {"EMULATED_NPU_STATE": str(state)}, models=False)
    forks.state = state
    yield forks
    forks.end()


@pytest.fixture
def train(machine, tmp_path):
    trainer = Trainer(machine, tmp_path / "runs")
    trainer.devices = 4
    yield trainer
    machine.variables.clear()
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
    assert excluded(run) == [(socket.gethostname(), "1")] and "507015" in run.events("excluded")[0]["reason"]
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
@pytest.mark.thorough
def test_a_chip_that_fails_its_check_never_trains(train, machine, undisturbed, fault, device, said):
    spoil(machine, fault, device)
    run = train(*BASE, {"recovery.device_timeout_s": 3 if fault == "DEAD" else 60}, workers=2)
    assert excluded(run) == [(socket.gethostname(), str(device))] and said in run.events("excluded")[0]["reason"]
    assert len(run.events("failure")) == 1 and last_devices(run) == [str(1 - device), "2"]
    assert largest_difference(run.tensors(), undisturbed.tensors()) == 0


@pytest.mark.thorough
def test_a_pair_that_is_slow_to_connect_is_not_at_fault(train, machine):
    machine.variables["EMULATED_NPU_CONNECT_S"] = "5"
    assert not train(*BASE, {"recovery.device_timeout_s": 3, "train.steps": 1}, workers=2).events("failure")


def test_a_check_that_every_device_fails_excludes_none(train, machine):
    spoil(machine, "WRONG", "0,1,2,3")
    with pytest.raises(RunFailed, match="known product wrong"):
        train(*BASE, workers=2)
    assert not train.run().events("excluded")


def test_a_single_rank_that_works_on_no_device_takes_none_from_later_jobs(train, machine):
    spoil(machine, "WRONG", "0,1")
    train.devices = 2
    with pytest.raises(RunFailed, match="known product wrong"):
        train(*BASE)
    assert train.run().events("excluded") and not BadDevices(str(train.storage)).read()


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
        # With the guard, a wrong chip would take the run back to its last check instead.
        kill = faults({"kind": "kill", "at": 12, "once": str(tmp_path / "struck")})
        train(*BASE, kill, {"recovery.verify_every": None}, workers=2)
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
    run = train.run()
    has_spare = workers < 4
    assert not run.events("excluded") and len(run.events("failure")) == 2 + has_spare
    assert len(run.events("suspected")) == len(run.events("readmitted")) == has_spare


def test_the_next_job_avoids_a_bad_chip_until_doctor_clears_it(train, machine, monkeypatch):
    def doctor(status):
        findings = _Findings([Check("devices open", status, "")], True, versions(), True, None)
        monkeypatch.setattr("raynpu.diagnostics.doctor._examine_node", lambda *_: findings)
        return [check.status for _, check in run_doctor_checks(train.config(*BASE)) if check.name == "bad device"]

    options = [*BASE, "train.steps=1"]
    spoil(machine, "WRONG", 1)
    train(*options, name="first", workers=2)
    second = train(*options, name="second", workers=2)
    assert last_devices(second) == ["0", "2"] and not second.events("failure")
    assert doctor("fail") == ["fail"]
    with pytest.raises(InputError, match=r"(?s)Too few devices.*device 1 .*known product wrong.*raynpu doctor"):
        train(*options, name="third", workers=4)
    spoil(machine, "WRONG", "")
    assert doctor("ok") == ["ok"] and doctor("ok") == []
    assert last_devices(train(*options, name="third", workers=2)) == ["0", "1"]


class HasAnotherChipOnOneRank(ToyTask):
    def build_model(self):
        if is_rank(1):
            import torch_npu

            torch_npu.npu.get_device_name = lambda *_: "Ascend910B4"
        return super().build_model()


@pytest.mark.thorough
def test_a_job_on_two_kinds_of_chip_is_refused(train):
    with pytest.raises(InputError, match=r"one kind, and these are Ascend910B3 on node .* and Ascend910B4"):
        train(*BASE[1:], TOY | {"task": f"{__name__}:HasAnotherChipOnOneRank"}, workers=2)


def test_a_job_takes_a_block_of_ports_that_no_other_has(train, tmp_path):
    with closing(PortClaim("127.0.0.1")) as other_job:
        taken = other_job.take(0)
        train(*BASE, {"train.steps": 1, "data.environment_to": str(tmp_path / "env")}, workers=2)
    ports = {int(json.loads((tmp_path / f"env{rank}").read_text())["HCCL_IF_BASE_PORT"]) for rank in (0, 1)}
    assert len(ports) == 1 and ports != {61000 + 64 * taken}


@pytest.mark.thorough
def test_a_killed_ranks_chip_is_waited_for_while_it_is_busy(train, machine, undisturbed, tmp_path):
    machine.variables["EMULATED_NPU_BUSY_S"] = "4"
    kill = faults({"kind": "kill", "at": 8, "once": str(tmp_path / "struck")})
    run = train(*BASE, kill, "recovery.max_failures=1", workers=2)
    (failure,) = run.events("failure")
    (resumed,) = run.events("resumed")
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
