"""Running out of memory, offloading and the plan, with torch_npu's own allocator. benchmarks/npu_memory.py has more."""

import pytest

from raynpu.driver.plan import make_plan
from tests.support.memory import MEASURING
from tests.support.runs import ENGINES, largest_difference

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
RUN = {
    "data": {"train": "builtin://python-docs", "seq_len": 64},
    "train": {"steps": 2, "batch_size": 32},
    "engine.precision": "fp32",
    "eval.enabled": False,
    "recovery": {"snapshot_every": 0, "max_failures": 0},
}
# Logits take much memory for little work.
WIDE_VOCABULARY = {"model": {"family": "llama", "config": SIZES | {"vocab_size": 8192}}}


def planned_mb(on_npus, *layers, workers):
    sizes = make_plan(on_npus.config(*layers, name="planned", workers=workers)).summary()["memory_mb"]
    return sizes["total"] - sizes.get("hccl", 0)


@pytest.fixture(scope="module")
def roomy(module_train):
    return module_train(RUN, WIDE_VOCABULARY)


@pytest.mark.parametrize("engine", ["ddp", "zero2", "fsdp"])
def test_a_small_npu_gives_the_losses_of_a_roomy_device_and_the_planned_peak(on_npus, roomy, engine):
    on_npus.forks.variables |= {"EMULATED_NPU_MEMORY_MB": "78", "HCCL_BUFFSIZE": "1"}
    layers = [RUN, WIDE_VOCABULARY, ENGINES[engine]]
    run = on_npus(*layers, MEASURING, workers=2)
    changed = run.events("out_of_memory")[-1]["changed"]
    assert changed["train.micro_batch_size"] < 16 and not run.events("failure")
    assert largest_difference(run.curve(), roomy.curve()) < 1e-5
    assert planned_mb(on_npus, *layers, changed, workers=2) == pytest.approx(run.curve("peak_mb")[2], rel=0.1)


def test_offloading_halves_the_activations_and_changes_no_bit_and_no_wait(on_npus):
    deep = {"model": {"family": "llama", "config": SIZES | {"num_hidden_layers": 6}}, "train.batch_size": 8}
    kept = on_npus(RUN, deep, MEASURING, name="kept")
    offloaded = on_npus(RUN, deep, MEASURING, "engine.offload_activations=true")
    assert largest_difference(offloaded.tensors(), kept.tensors()) == 0
    assert offloaded.curve("step_mb")[2] < 0.5 * kept.curve("step_mb")[2]
    assert offloaded.curve("waits") == kept.curve("waits")
