"""What a planned run would take, as `raynpu plan` reports it."""

from dataclasses import replace
from typing import Any

from raynpu.config.phases import Phase, phases_of, steps_in_phases
from raynpu.config.schema import Config
from raynpu.data.batch_layout import BatchLayout
from raynpu.driver import memory
from raynpu.models.spec import SampleCost
from raynpu.redaction import redact_all
from raynpu.tasks.base import Task


def summarize(task: Task, size: memory.ModelSize, costs: list[SampleCost], length: int, epoch: int) -> dict[str, Any]:
    """Of a run of `length` steps over `epoch` samples.

    The batch and the FLOPs of a step are the first phase's. The memory is that of the phase that needs most.
    """
    config, phases = task.config, phases_of(task.config)
    workers = config.cluster.worker_range[0] if config.cluster.worker_range else config.useful_workers(1)
    steps = steps_in_phases(phases, length)
    samples = [count * phase.batch_size for count, phase in zip(steps, phases, strict=True)]
    taken = [(phase, cost, count) for phase, cost, count in zip(phases, costs, steps, strict=True) if count]
    rows = [_phase_row(*each) for each in taken]
    (first, first_cost, _), sources = taken[0], task.data_spec.usage(samples)
    groups = max(workers // config.engine.workers_per_sample, 1)
    layout, tokens = BatchLayout(first.batch_size, groups, first.micro_batch_size), _total(rows, "tokens")
    needs = [_memory(config, replace(size, cost=cost), phase, workers) for phase, cost, _ in taken]
    repeated = sum(source["tokens"] * source["repeated"] for source in sources)
    return {
        "config": redact_all(config.plain()),
        "parameters": size.parameters,
        "steps": length,
        "train_samples": epoch,
        "epochs": (tokens / (costs[0].tokens or 1) if tokens else sum(samples)) / epoch,
        "tokens": tokens,
        "phases": rows,
        "sources": sources,
        "repeated": repeated / tokens if sources and tokens else None,
        "flops_per_step": first_cost.flops and first_cost.flops * first.batch_size,
        "flops": _total(rows, "flops"),
        "batch": {
            "size": layout.batch_size,
            "workers": workers,
            "tensor_parallel": config.engine.tensor_parallel,
            "micro_batches": layout.micro_batches,
            "micro_batch_size": layout.micro_batch_size,
        },
        **max(needs, key=lambda need: need["memory_mb"]["total"]),
    }


def _phase_row(phase: Phase, cost: SampleCost, steps: int) -> dict[str, Any]:
    samples = steps * phase.batch_size
    return {
        "from_step": phase.first_step,
        "steps": steps,
        "batch_size": phase.batch_size,
        "seq_len": cost.tokens,
        "tokens": cost.tokens and cost.tokens * samples,
        "flops": cost.flops and cost.flops * samples,
    }


def _total(rows: list[dict[str, Any]], name: str) -> Any:
    return rows[0][name] and sum(row[name] for row in rows)


def _memory(config: Config[Any, Any], size: memory.ModelSize, phase: Phase, workers: int) -> dict[str, Any]:
    batch = {"batch_size": phase.batch_size, "micro_batch_size": phase.micro_batch_size}
    config = config.model_copy(update={"train": config.train.model_copy(update=batch)})
    chosen = memory.ParallelLayout(config.engine, workers, phase.micro_batch_size)
    fits = memory.fits(config, size, chosen)
    suggestion = None if fits else memory.suggest(config, size, chosen)
    if suggestion and phase.first_step > 1:
        own = f"micro_batch_size (in the phase from step {phase.first_step})"
        suggestion = [override.replace("train.micro_batch_size", own) for override in suggestion]
    return {
        "memory_mb": memory.estimate_mb(config, size, chosen),
        "device_memory_gb": memory.device_memory_gb(config),
        "fits": fits,
        "suggestion": suggestion,
    }
