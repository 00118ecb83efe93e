"""The self-test on emulated NPUs, and stragglers. Both compare the ranks' times, so these tests run alone."""

import json
import socket

import pytest

from raynpu.diagnostics.families import family_fields
from raynpu.diagnostics.speed import slower_than_plain
from tests import emulator
from tests.integration.ascend.test_training import selftest
from tests.support.fork_server import ForkServer
from tests.support.kernel_cases import NPU_OPERATORS
from tests.support.runs import Trainer
from tests.unit.driver.test_recovery import BASE, faults

pytestmark = [pytest.mark.slow, pytest.mark.thorough]


def test_the_self_test_passes_on_eight():
    status, report = selftest(8)
    assert (status, report["problems"], report["backend"]) == (0, [], "hccl"), report["problems"]
    assert [device["device"] for device in report["devices"]] == [f"npu:{index}" for index in range(8)]
    assert len(report["checks"]) == 6 * 4 + 1 and report["checks"][-1]["dtype"] == "fp32 32x255x255x3"
    assert len({timing["collective"] for timing in report["timings"]}) == 6


@pytest.mark.parametrize(("fault", "kind"), [("CORRUPT", "wrong"), ("SLOW", "slow")])
def test_the_self_test_names_a_faulty_rank(fault, kind):
    status, report = selftest(3, env={f"EMULATED_NPU_{fault}_RANK": "1", "ASCEND_RT_VISIBLE_DEVICES": "4,5,6"})
    (problem,) = report["problems"]
    assert (status, problem["kind"], problem["rank"], problem["device_id"]) == (1, kind, 1, "5")
    assert f"rank 1 (node {socket.gethostname()}, npu 5)" in problem["text"]


def test_acceptance_writes_a_report_without_names(tmp_path):
    status, report = selftest(
        2, "--acceptance", f"run.storage={tmp_path}", env={"EMULATED_NPU_WRONG_OP": "npu_rms_norm"}
    )
    assert status == 1 and {problem["kind"] for problem in report["problems"]} == {"fused", "verify"}
    blamed = {
        row["family"]: row["first_difference"] and row["first_difference"]["operator"] for row in report["verify"]
    }
    assert blamed == dict.fromkeys(family_fields(16), "rms_norm") | {"gpt2": None, "gpt_neox": None}
    assert report["fused"]["rotary bf16"] is None and "forward pass differs" in report["fused"]["rms_norm fp32"]
    assert [(stage["resumed_from"], stage["fault"]) for stage in report["training"]] == [
        (s, None) for s in (None, 3, 6, 9, 12, 15)
    ]
    speed = report["speed"]
    assert [row["operator"] for row in speed["operators"]] == [name for name in NPU_OPERATORS if name != "rms_norm"]
    assert speed["turn_off"] == slower_than_plain(speed["operators"]) and speed["model"] == "a miniature Qwen3"
    assert [step["loop"] for step in speed["steps"] if 0 < step["mfu"] < 1] == ["raynpu", "plain loop"]
    (written,) = tmp_path.iterdir()
    assert str(written) == report["report"] and json.loads(written.read_text())["training"] == report["training"]
    assert f"node {socket.gethostname()}" in json.dumps(report) and "node node-0" in written.read_text()
    assert f'"{socket.gethostname()}"' not in written.read_text()


def test_only_a_clearly_slower_operator_is_to_be_turned_off():
    times = {"rms_norm": 0.3, "rotary": 1.05, "swiglu": 1.5}
    assert slower_than_plain([{"operator": name, "fused_ms": ms, "plain_ms": 1} for name, ms in times.items()]) == [
        "swiglu"
    ]


def test_a_persistently_slow_rank_is_named(train):
    run = train(
        *BASE, faults({"kind": "slow", "rank": 2, "until": 99}), "train.steps=70", "checkpoint.every=0", workers=3
    )
    assert [event["rank"] for event in run.events("straggler")] == [2] and not run.events("excluded")
    assert run.result["slowest_rank"]["rank"] == 2


def test_a_straggler_is_replaced_on_request(tmp_path):
    forks = ForkServer("npu", emulator.environment(4), models=False)
    trainer = Trainer(forks, tmp_path)
    options = ["train.steps=150", "checkpoint.every=0", "engine.precision=fp32"]
    trainer.devices = 4
    slow = faults({"kind": "slow", "rank": 1, "until": 999, "device_id": "1"})
    try:
        run = trainer(*BASE, slow, *options, "recovery.exclude_stragglers=true", "recovery.max_failures=0", workers=3)
    finally:
        forks.end()
    (excluded,) = run.events("excluded")
    (resumed,) = run.events("resumed")
    assert (excluded["device"], resumed["step"]) == ("1", run.events("restarting")[0]["step"])
    assert sorted(event["device_id"] for event in run.events("worker_started")[3:]) == ["0", "2", "3"]
