"""The engines and the axes on emulated NPUs, against the CPU."""

import pytest

from raynpu import RunFailed
from raynpu.driver.plan import make_plan
from tests.support.images import SMALL
from tests.support.lm import layouts
from tests.support.runs import ENGINES, TOY, largest_difference
from tests.unit.engines.test_scaling import fsdp, lm, offloaded

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
FP32 = {"engine.precision": "fp32"}
COUNTING = {"callbacks": ["tests.support.lm.layout_callbacks:CountOnTheNpu"]}


def planned_hccl_mb(on_npus, *layers, workers):
    return make_plan(on_npus.config(*layers, name="planned", workers=workers)).summary()["memory_mb"]["hccl"]


def test_every_engine_continues_one_run(on_npus, train):
    options = [TOY, {"schedule.name": "constant"}]
    for number, engine in enumerate(ENGINES.values(), 1):
        run = on_npus(FP32, *options, engine, {"train.steps": 3 * number}, workers=2)
    on_cpu = train(*options, "train.steps=15")
    assert [event["backend"] for event in run.events("worker_started")] == ["hccl"] * 10
    assert largest_difference(run.curve(), on_cpu.curve()) < 1e-5
    assert largest_difference(run.tensors(), on_cpu.tensors()) < 1e-5


@pytest.mark.parametrize("axis", ["tp", "cp", "ep", "pp"])
def test_each_axis_follows_one_plain_process(on_npus, tmp_path, axis):
    options = [*layouts.model("qwen3_moe"), layouts.short_documents(tmp_path), {"eval.max_samples": 2}]
    run = on_npus(FP32, *options, layouts.divided(**{axis: 2}), COUNTING, workers=2)
    assert "grouped_linear" in run.events("worker_started")[0]["fused_ops"]
    layouts.assert_follows(run, layouts.reference_of(*options))
    assert run.curve("on_ai_cpu") == {4: 0}
    assert run.curve("hccl_mb")[4] == planned_hccl_mb(on_npus, *options, layouts.divided(**{axis: 2}), workers=2)
    # A step with a callback waits four times. Divided experts add one for each of two micro-batches in three layers.
    assert run.curve("waits") == {4: 4 + 2 * 3 * (axis == "ep")}


def test_a_stuck_stage_is_named_although_the_others_hosts_have_gone_on(on_npus, tmp_path):
    stuck = {"kind": "hang", "step": 1, "rank": 1, "once": str(tmp_path / "struck")}
    callbacks = [{"name": "tests.support.lm.layout_callbacks:Fail", "arguments": stuck}]
    # The plain form of the experts' product waits for the device, so the first stage's host stops in mid-step.
    options = {"engine.disabled_kernels": ["grouped_linear"], "callbacks": callbacks, "eval.enabled": False}
    options |= {"recovery": {"hang_timeout_s": 8, "max_failures": 0}, "train": {"steps": 2, "micro_batch_size": 1}}
    # The hook would strike in the check of step 1's pinned checkpoint, which has the time limit of slow work.
    options["recovery.verify_every"] = None
    with pytest.raises(RunFailed, match=r"rank 1 .* is stuck"):
        on_npus(FP32, *layouts.model("qwen3_moe"), layouts.divided(pp=2), options, workers=2)


def test_tensor_parallelism_and_offload_continue_one_run(on_npus, train):
    options = [*lm("llama"), {"eval.max_samples": 3}]
    run = on_npus(FP32, *options, fsdp(tensor_parallel=2), COUNTING, "train.steps=4", workers=4)
    assert run.curve("hccl_mb")[4] == planned_hccl_mb(on_npus, *options, fsdp(tensor_parallel=2), workers=4)
    run = on_npus(
        FP32, *options, offloaded(3, parameters=True), {"engine.tensor_parallel": 1}, COUNTING, "train.steps=5"
    )
    on_cpu = train(*options, "train.steps=5", "eval.every=4")
    assert largest_difference(run.curve(), on_cpu.curve()) < 1e-5
    assert largest_difference(run.curve("val/loss"), on_cpu.curve("val/loss")) < 1e-5
    assert largest_difference(run.tensors(), on_cpu.tensors()) < 1e-5


def test_segmentation_trains_under_ddp_and_zero_2_and_in_fp16(on_npus, train):
    options = [SMALL, {"optimizer": {"name": "sgd", "lr": 0.01}, "schedule.name": "constant"}]
    half = {"engine": {"precision": "fp16", "loss_scale": 128}, "eval": {"enabled": True, "max_samples": 2}}
    for steps, stage in enumerate([ENGINES["ddp"], ENGINES["zero2"], half], 1):
        run = on_npus(FP32, *options, stage, {"train.steps": steps}, workers=2)
    two_steps = train(*options, "train.steps=2", name="two", workers=2)
    on_cpu = train(*options, workers=2)
    assert largest_difference(run.weights(2), two_steps.weights()) < 1e-5
    assert run.curve()[3] == pytest.approx(on_cpu.curve()[3], abs=5e-3) and not run.curve("train/skipped")
    assert run.curve("train/loss_scale") == {3: 128} and 3 in run.curve("val/miou")


def test_muon_in_half_precision_and_with_offload(on_npus, train):
    options = [TOY, {"optimizer.name": "muon", "eval.enabled": False}]
    exact = train(*options, "train.steps=10", "checkpoint.at=[1]")
    moved = (exact.weights()["hidden.weight"] - exact.weights(1)["hidden.weight"]).norm()
    half = {"precision": "fp16", "loss_scale": 128}
    for number, engine in enumerate([[fsdp(precision="bf16")], [offloaded(2), {"engine": half}]]):
        run = on_npus(*options, *engine, name=f"run{number}", workers=2)
        assert 0 < (run.weights()["hidden.weight"] - exact.weights()["hidden.weight"]).norm() < 0.1 * moved


def test_fp16_under_zero_follows_the_same_loss_scale_as_ddp(on_npus, train):
    scale = {"engine": {"precision": "fp16", "initial_loss_scale": 2.0**20, "loss_scale_window": 3}}
    run = on_npus(TOY, scale, {"engine.name": "deepspeed"}, workers=2)
    on_cpu = train(TOY, scale, workers=2)
    assert run.curve("train/skipped") and run.curve("train/loss_scale") == on_cpu.curve("train/loss_scale")
    assert largest_difference(run.curve(), on_cpu.curve()) < 5e-3
