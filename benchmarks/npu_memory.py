"""Compares the plan with the peak of torch_npu's allocator on the emulated NPU, and counts what offloading saves."""

import tempfile
from pathlib import Path

from benchmarks.contest import verdict
from raynpu.driver.plan import make_plan
from tests import emulator
from tests.support.fork_server import ForkServer
from tests.support.memory import MEASURING
from tests.support.runs import ENGINES, Trainer, largest_difference

SIZES = {"hidden_size": 64, "num_hidden_layers": 8, "num_attention_heads": 2, "intermediate_size": 192}
RUN = {
    "model": {"family": "qwen3", "config": SIZES | {"head_dim": 32, "num_key_value_heads": 1}},
    "data": {"train": "builtin://python-docs", "seq_len": 128},
    "train": {"steps": 2, "batch_size": 8},
    "engine.precision": "bf16",
    "eval.enabled": False,
    "recovery.snapshot_every": 0,
}


def measure(train, engine, offloads):
    """Returns the run, and the plan's memory without HCCL's buffers, which are not the allocator's."""
    layers = [RUN, ENGINES[engine], {"engine.offload_activations": offloads}]
    sizes = make_plan(train.config(*layers, name="planned", workers=2)).summary()["memory_mb"]
    return train(*layers, MEASURING, name=f"{engine}-{offloads}", workers=2), sizes["total"] - sizes["hccl"]


def npu_memory(rounds):
    """Allocations hardly differ between rounds, so one is enough."""
    forks = ForkServer("npu", emulator.environment(2))
    try:
        with tempfile.TemporaryDirectory() as storage:
            for engine in ("ddp", "zero2", "fsdp"):
                results = [measure(Trainer(forks, Path(storage)), engine, offloads) for offloads in (False, True)]
                for name, (run, planned) in zip(("kept", "offloaded"), results, strict=True):
                    peak = run.curve("peak_mb")[2]
                    print(f"\n{engine}, activations {name}: a peak of {peak:.2f} MB, planned {planned:.2f}")
                    yield verdict("the plan's error", abs(planned / peak - 1), 0.1)
                (kept, _), (offloaded, _) = results
                ratio = offloaded.curve("step_mb")[2] / kept.curve("step_mb")[2]
                yield verdict("what a step adds, over kept", ratio, 0.5)
                yield verdict("more waits", offloaded.curve("waits")[2] - kept.curve("waits")[2], 0)
                yield verdict("the weights' difference", largest_difference(offloaded.weights(), kept.weights()), 0)
    finally:
        forks.end()
