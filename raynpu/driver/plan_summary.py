"""Estimates a planned run's tokens, memory, traffic and time, for `raynpu plan`."""

from dataclasses import asdict, replace
from typing import Any

from raynpu.config.combinations import check_combinations
from raynpu.config.engine import NO_PARALLELISM
from raynpu.config.phases import Phase, phases_of, steps_in_phases
from raynpu.errors import InputError
from raynpu.models.spec import SampleCost
from raynpu.planner import memory, search, timing, traffic
from raynpu.planner.layout import Layout, ModelSize
from raynpu.redaction import redact_all
from raynpu.tasks.base import Task, overrides

_MOST_LAYOUTS = 8
# A smaller gain may be no more than the error of the assumed rates.
_MUCH_FASTER = 1.25


def summarize(task: Task, size: ModelSize, costs: list[SampleCost], length: int, epoch: int | None) -> dict[str, Any]:
    """Returns the report for a run of `length` steps. `epoch` is the number of samples, or None without data.

    The figures for a step are the first phase's. The memory and the other layouts are for the phase that needs the most
    memory.
    """
    config = task.config
    phases = phases_of(task.config)
    workers = config.cluster.worker_range[0] if config.cluster.worker_range else config.useful_workers(1)
    steps = steps_in_phases(phases, length)
    samples = [count * phase.batch_size for count, phase in zip(steps, phases, strict=True)]
    taken = [(phase, cost, count) for phase, cost, count in zip(phases, costs, steps, strict=True) if count]
    rows = [_phase_row(*each) for each in taken]
    layouts = [_layout(task, replace(size, cost=cost), phase, workers) for phase, cost, _ in taken]
    first = layouts[0]
    tokens = _total(rows, "tokens")
    sources = task.data_spec.usage(samples)
    repeated = sum(source["tokens"] * source["repeated"] for source in sources)
    largest, row = max(zip(layouts, rows, strict=True), key=lambda each: memory.estimate_mb(each[0])["total"])
    rates = timing.cluster_rates(config)
    seconds = [timing.seconds_per_step(layout, rates) if rates else None for layout in layouts]
    total_s = sum((each or 0) * row["steps"] for each, row in zip(seconds, rows, strict=True))
    others = _other_layouts(task, largest, row["from_step"], rates, sum(row["flops"] or 0 for row in rows))
    return {
        "faster": _much_faster(largest, others, rates),
        "config": redact_all(config.plain()),
        "parameters": size.parameters,
        "trainable_parameters": size.trainable,
        "checkpoint_mb": memory.checkpoint_mb(first),
        "steps": length,
        "train_samples": epoch,
        "epochs": epoch and (tokens / (costs[0].tokens or 1) if tokens else sum(samples)) / epoch,
        "tokens": tokens,
        "phases": rows,
        "sources": sources,
        "repeated": repeated / tokens if sources and tokens else None,
        "flops_per_step": first.model.cost.flops and first.model.cost.flops * first.batch.batch_size,
        "flops": _total(rows, "flops"),
        "batch": {
            "size": first.batch.batch_size,
            "workers": workers,
            "tensor_parallel": config.engine.tensor_parallel,
            "micro_batches": first.batch.micro_batches,
            "micro_batch_size": first.batch.micro_batch_size,
        },
        "workers_per_sample": config.engine.workers_per_sample,
        "pipeline_layers": size.anatomy.chunk_sizes(config.engine) if size.anatomy and len(first.stages) > 1 else None,
        "sent_mb": traffic.sent_mb(first),
        "bubble": timing.bubble(first),
        "rates": rates and asdict(rates) | {"efficiency": timing.EFFICIENCY, "overlap": timing.OVERLAP},
        **_speed(first, rates),
        "days": total_s / 86400 or None,
        **_fit(task, largest, row["from_step"]),
        "layouts": others,
    }


def _speed(layout: Layout, rates: timing.Rates | None) -> dict[str, float | None]:
    seconds = timing.seconds_per_step(layout, rates) if rates else None
    if rates is None or seconds is None:
        return dict.fromkeys(("seconds_per_step", "tokens_per_s", "mfu"))
    return {
        "seconds_per_step": seconds,
        "tokens_per_s": timing.tokens_per_s(layout, seconds),
        "mfu": timing.mfu(layout, rates, seconds),
    }


def _much_faster(current: Layout, others: list[dict[str, Any]], rates: timing.Rates | None) -> dict[str, Any] | None:
    """Returns the fastest of the other layouts with its speed-up, if the config's layout is much slower."""
    own_s = timing.seconds_per_step(current, rates) if rates else None
    if not others or own_s is None or own_s < _MUCH_FASTER * others[0]["seconds_per_step"]:
        return None
    return others[0] | {"speedup": own_s / others[0]["seconds_per_step"]}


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


def _layout(task: Task, size: ModelSize, phase: Phase, workers: int) -> Layout:
    batch = {"batch_size": phase.batch_size, "micro_batch_size": phase.micro_batch_size}
    config = task.config.model_copy(update={"train": task.config.train.model_copy(update=batch)})
    return Layout(config, size, config.engine, workers, phase.micro_batch_size)


def _fit(task: Task, layout: Layout, first_step: int) -> dict[str, Any]:
    """Returns the memory estimate, and suggests the simplest layout that fits if this one does not."""
    fits = memory.fits(layout)
    return {
        "memory_mb": memory.estimate_mb(layout),
        "device_memory_gb": memory.device_memory_gb(layout.config),
        "fits": fits,
        "suggestion": None if fits else suggested_overrides(task, layout, first_step),
    }


def suggested_overrides(task: Task, layout: Layout, first_step: int) -> list[str] | None:
    """Returns the overrides for the simplest layout that fits, in the phase from `first_step`, or None if none does."""
    better = search.simplest_layout(layout, _allowed_axes(task))
    return _overrides(layout, better, first_step) if better else None


def _other_layouts(
    task: Task, current: Layout, first_step: int, rates: timing.Rates | None, flops: float
) -> list[dict[str, Any]]:
    """Returns a row for each of the fastest layouts on the same workers."""
    if rates is None or not flops or task.config.cluster.worker_range is None:
        return []
    steps = flops / ((current.model.cost.flops or 1) * current.batch.batch_size)
    rows = []
    for layout in search.fastest_layouts(current, _allowed_axes(task), rates)[:_MOST_LAYOUTS]:
        seconds = timing.seconds_per_step(layout, rates) or 0.0
        rows.append(
            {
                "engine": layout.engine.label,
                "memory_mb": memory.estimate_mb(layout)["total"],
                "sent_mb": traffic.sent_mb(layout)["total"],
                "bubble": timing.bubble(layout),
                **_speed(layout, rates),
                "days": seconds * steps / 86400,
                "overrides": _overrides(current, layout, first_step),
            }
        )
    return rows


def _overrides(current: Layout, other: Layout, first_step: int) -> list[str]:
    own = f"micro_batch_size (in the phase from step {first_step})" if first_step > 1 else "train.micro_batch_size"
    return [override.replace("train.micro_batch_size", own) for override in search.overrides(current, other)]


def _allowed_axes(task: Task) -> set[str]:
    """Returns the kinds of parallelism that the task and config accept, by trying each at degree 2."""
    allowed = set()
    for axis in ("context_parallel", "expert_parallel", "pipeline_parallel"):
        engine = task.config.engine.model_copy(update=NO_PARALLELISM | {"name": "fsdp", axis: 2})
        cluster = task.config.cluster.model_copy(update={"workers": "auto"})
        try:
            check_combinations(task.config.model_copy(update={"engine": engine, "cluster": cluster}))
            task.model_spec.division.with_engine(engine).check()
        except InputError:
            continue
        allowed.add(axis)
    return allowed - ({"pipeline_parallel"} if overrides(task, "loss") else set())
