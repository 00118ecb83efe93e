"""What a step asks of the emulated NPU, and the counters that tell."""

from dataclasses import replace

import pytest

from benchmarks.counting import works
from benchmarks.counting.fallbacks import Wheel
from benchmarks.counting.report import least_bytes
from benchmarks.counting.runs import OURS, counts_of
from tests.test_emulator import run_together

pytestmark = [pytest.mark.slow, pytest.mark.thorough]


@pytest.fixture(scope="module")
def wheel(reference_wheel):
    return Wheel(reference_wheel("torch_npu"))


def test_each_counter_moves_with_its_fault(tmp_path):
    ranks = [["-m", "tests.emulator.checks.counting", rank, tmp_path / "store"] for rank in "01"]
    assert run_together(*ranks) == ["all passed"] * 2


def test_the_wheel_tells_which_operators_fall_back(wheel):
    on_cpu = ["aten::_fused_adam_", "aten::special_airy_ai", "aten::linalg_eig"]
    on_npu = [
        "aten::_fused_adamw_",
        "aten::add.Tensor",
        "aten::mm",
        "aten::clone",
        "aten::select_backward",
        "npu::npu_swiglu",
    ]
    assert [name for name in on_cpu + on_npu if wheel.falls_back(name)] == on_cpu


UNTIED = replace(works.FSDP, model=works.FSDP.model | {"tie_word_embeddings": False})


@pytest.mark.parametrize("work", [works.DENSE, UNTIED], ids=["ddp", "fsdp"])
def test_a_dense_step_waits_once_and_sends_no_more_than_it_must(work, wheel):
    work = replace(work, model=work.model | {"num_hidden_layers": 2, "vocab_size": 512}, length=32)
    counts = counts_of(OURS, work)
    assert counts["waits"] == 1 and not list(filter(wheel.falls_back, counts["launches"]))
    assert counts["sent_mb"] * 2**20 == pytest.approx(least_bytes(work), rel=1e-3)
    assert counts["early_collectives"] > 0
    launches, passes = counts["launches"], 2 * works.MICRO_BATCHES
    assert launches["npu::npu_fusion_attention"] == launches["npu::npu_swiglu_backward"] == passes
