"""What expert, context and pipeline parallelism save on four CPU ranks, and how near `raynpu plan` comes to that."""

import json
import tempfile
from pathlib import Path

from benchmarks.contest import verdict
from benchmarks.step_meter import MEASURED_STEP
from raynpu.driver.plan import make_plan
from tests.support.fork_server import ForkServer
from tests.support.lm.layouts import divided
from tests.support.runs import Trainer

SIZES = {"hidden_size": 128, "num_attention_heads": 8, "num_key_value_heads": 4, "intermediate_size": 384}
EXPERTS = {"num_hidden_layers": 8, "num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
COMMON = {
    "data.train": "builtin://python-docs",
    "train": {"steps": MEASURED_STEP, "micro_batch_size": 1},
    "eval.enabled": False,
    "recovery.snapshot_every": 0,
}


def work(family, fields, seq_len, batch_size):
    return {
        "model": {"family": family, "config": SIZES | fields},
        "data.seq_len": seq_len,
        "train.batch_size": batch_size,
    }


MIXTURE = work("qwen3_moe", EXPERTS, 64, 4)
LONG = work("qwen3", {"num_hidden_layers": 8}, 2048, 1)
CASES = {
    "experts, FSDP alone": (MIXTURE, divided(), 4),
    "experts, expert parallel 4": (MIXTURE, divided(ep=4), 4),
    "2,048 tokens, one rank": (LONG, divided(), 1),
    "2,048 tokens, context parallel 4": (LONG, divided(cp=4), 4),
    "pipeline 4, 4 micro-batches": (work("qwen3", {"num_hidden_layers": 8}, 512, 4), divided(pp=4), 4),
    "pipeline 4, 16 micro-batches": (work("qwen3", {"num_hidden_layers": 8}, 512, 16), divided(pp=4), 4),
    "tensor 2, context 2, recomputing": (LONG, divided(tp=2, cp=2, activation_checkpointing=True), 4),
}


def measure(train, name, layers, workers):
    """The largest of each figure over the ranks, and the plan."""
    folder = train.storage / f"{name}-measured"
    folder.mkdir()
    meter = {"callbacks": [{"name": "benchmarks.step_meter:StepMeter", "arguments": {"folder": str(folder)}}]}
    train(COMMON, *layers, meter, name=name, workers=workers)
    ranks = [json.loads(path.read_text()) for path in folder.iterdir()]
    summary = make_plan(train.config(COMMON, *layers, workers=workers)).summary()
    # No checkpoint is taken in the measured step.
    planned = {
        "peak": summary["memory_mb"]["total"] - summary["memory_mb"]["checkpoint"],
        "sent": summary["sent_mb"]["total"],
    }
    return {figure: max(rank[figure] for rank in ranks) for figure in ranks[0]}, planned


def layouts(rounds):
    """Bytes and allocations hardly differ between rounds, so one is enough."""
    forks = ForkServer()
    results = {}
    try:
        with tempfile.TemporaryDirectory() as storage:
            train = Trainer(forks, Path(storage))
            for number, (name, (*layers, workers)) in enumerate(CASES.items()):
                results[name] = measure(train, f"case-{number}", layers, workers)
    finally:
        forks.end()
    for name, (measured, planned) in results.items():
        print(f"\n{name}: a step adds at most {measured['passing']:.1f} MB")
        for figure, label, bar in [("peak", "MB held", 0.15), ("sent", "MB sent", 0.05)]:
            print(f"  {label} {measured[figure]:.2f}, planned {planned[figure]:.2f}")
            if measured[figure]:
                yield verdict("the plan's error", abs(planned[figure] / measured[figure] - 1), bar)
    fsdp, expert, one_rank, context, few, many, _ = (measured for measured, _ in results.values())
    print()
    yield verdict("bytes under expert parallelism, over FSDP's", expert["sent"] / fsdp["sent"], 0.5)
    yield verdict(
        "activations under context parallelism, over one rank's", context["passing"] / one_rank["passing"], 0.35
    )
    yield verdict("a pipeline's activations at 16 micro-batches, over 4", many["passing"] / few["passing"], 1.05)
