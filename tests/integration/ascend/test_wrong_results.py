"""Chips that begin to compute wrongly in mid-run, and the verdicts on a NaN, on an emulated machine with four NPUs."""

import json

import pytest
import yaml

from raynpu import RunFailed
from raynpu.run.status import status_of
from raynpu.storage import Location
from tests.support.going_wrong import CorruptsCollectives, SetVariable, Spoil, WrongOutsideProducts, callback
from tests.support.runs import ENGINES, TOY, largest_difference

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
BASE = [TOY, {"engine.precision": "fp32", "model.dropout": 0.2, "eval.enabled": False, "train.steps": 10}]
BASE.append({"checkpoint": {"every": 1, "keep": 1}, "recovery": {"verify_every": 4, "slow_phase_timeout_s": 100}})
UNGUARDED = {"recovery.verify_every": None}
OUTSIDE_PRODUCTS = {"task": f"{WrongOutsideProducts.__module__}:WrongOutsideProducts"}
LM = {
    "model": {"family": "llama", "config": {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}},
    "model.config.intermediate_size": 64,
    "data": {"train": "builtin://python-docs", "seq_len": 16},
    "train": {"steps": 5, "batch_size": 4},
    "eval.enabled": False,
}


@pytest.fixture
def train(on_npus, tmp_path):
    (tmp_path / "machine").mkdir()
    on_npus.forks.variables["EMULATED_NPU_STATE"] = str(tmp_path / "machine")
    on_npus.devices = 4
    return on_npus


def story(run):
    names = ("verified", "wrong_result", "excluded", "resumed")
    events = [event for event in run.lines("events.jsonl") if event["event"] in names]
    return [(event["event"], event["device"] if "device" in event else event["step"]) for event in events]


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (callback(Spoil, step=5, chip="1"), "differs from the CPU's by"),
        # No save must meet the fault, since the ranks might then hang.
        ({"task": f"{CorruptsCollectives.__module__}:CorruptsCollectives", "checkpoint.every": 0}, "a collective"),
        # The sum of the callbacks' requests is corrupt too, so the ranks fail, and are checked as they restart.
        (callback(Spoil, step=5, chip="1", fault="CORRUPT") | {"checkpoint.every": 0}, "a sum of known values"),
    ],
    ids=["products", "collectives", "found at a restart"],
)
def test_a_chip_that_goes_wrong_is_excluded_and_its_steps_are_taken_again(train, fault, said):
    calm = train(*BASE, UNGUARDED, name="calm", workers=2)
    run = train(*BASE, fault, {"recovery.snapshot_every": None}, workers=2)
    gone_back = [("wrong_result", "1"), ("excluded", "1"), ("resumed", 4)]
    assert story(run) == [("verified", 4), *gone_back, ("verified", 8), ("verified", 10)]
    assert said in run.events("excluded")[0]["reason"]
    assert largest_difference(run.tensors(), calm.tensors()) == 0 and run.curve() == calm.curve()
    assert status_of(Location.parse(str(run.folder)))["verified_step"] == 10


def test_an_error_of_a_thousandth_in_bf16_is_caught_by_default_before_the_run_calls_itself_finished(train):
    train.forks.variables["EMULATED_NPU_DRIFT"] = "0.001"
    calm = train(LM, UNGUARDED, name="calm", workers=2)
    run = train(LM, callback(Spoil, step=3, chip="0"), workers=2)
    assert story(run) == [("wrong_result", "0"), ("excluded", "0"), ("resumed", 0), ("verified", 5)]
    assert largest_difference(run.tensors(), calm.tensors()) == 0


def test_without_a_spare_the_job_fails_and_keeps_only_what_was_checked(train):
    train.devices = 2
    with pytest.raises(RunFailed, match=r"(?s)npu 1\) failed at step 8.*no spare device.*resume from step 4"):
        train(*BASE, callback(Spoil, step=5, chip="1"), workers=2)
    assert train.run().checkpoints() == [4] and train.run().result["step"] == 4


def test_a_single_device_is_checked_on_the_cpu(train, capfd):
    run = train(*BASE, callback(Spoil, step=5, chip="0"))
    assert story(run)[1:4] == [("wrong_result", "0"), ("excluded", "0"), ("resumed", 4)]
    assert "No device has a second one" in "".join(capfd.readouterr())


@pytest.mark.parametrize(("workers", "failures"), [(3, 1), (2, 3)], ids=["a majority", "a spare"])
def test_where_the_cpu_cannot_tell_a_third_device_settles_who_is_wrong(train, workers, failures):
    calm = train(*BASE, UNGUARDED, name="calm", workers=workers)
    run = train(*BASE, OUTSIDE_PRODUCTS, callback(Spoil, step=5, chip="1", fault="VECTOR"), workers=workers)
    assert [step for step in story(run) if isinstance(step[1], str)] == [("wrong_result", "1"), ("excluded", "1")]
    assert len(run.events("failure")) == failures and "the output of norm" in run.events("failure")[0]["text"]
    assert largest_difference(run.tensors(), calm.tensors()) == 0


def test_a_nan_from_a_chip_excludes_it_and_skips_no_step(train):
    train.forks.variables["EMULATED_NPU_DRIFT"] = "nan"
    calm = train(*BASE, ENGINES["fsdp"], UNGUARDED, name="calm", workers=2)
    run = train(*BASE, ENGINES["fsdp"], callback(Spoil, step=5, chip="1"), workers=2)
    assert [(event["step"], event["cause"]) for event in run.events("verdict")] == [(6, "device")]
    assert story(run)[1:4] == [("wrong_result", "1"), ("excluded", "1"), ("resumed", 4)]
    assert largest_difference(run.tensors(), calm.tensors()) == 0 and not run.curve("train/skipped")


def test_a_nan_from_a_kernel_switches_it_off_and_skips_no_step(train):
    fp32 = {"engine.precision": "fp32", "recovery.snapshot_every": None}
    calm = train(LM, fp32, UNGUARDED, name="calm", workers=2)
    run = train(LM, fp32, callback(SetVariable, step=3, name="EMULATED_NPU_NAN_OP", value="npu_swiglu"), workers=2)
    (verdict,) = run.events("verdict")
    assert (verdict["step"], verdict["cause"], verdict["kernels"]) == (4, "kernel", ["swiglu"])
    assert [event["step"] for event in run.events("resumed")] == [3]
    assert "swiglu" in run.events("worker_started")[0]["fused_ops"]
    assert all("swiglu" not in event["fused_ops"] for event in run.events("worker_started")[-2:])
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["engine"]["disabled_kernels"] == ["swiglu"]
    assert largest_difference(run.curve(), calm.curve()) < 1e-5 and not run.events("excluded")


def test_rounding_noise_raises_no_alarm(train):
    train.forks.variables["EMULATED_NPU_NOISE"] = "1"
    run = train(LM, {"recovery.verify_every": 1}, workers=2)
    assert story(run) == [("verified", step) for step in range(1, 6)], json.dumps(run.events("failure"))
