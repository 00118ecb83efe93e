"""Searches the parallel layouts that a model allows, for the fastest or the least complex that fit in memory."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Literal

from raynpu.config.engine import NO_PARALLELISM
from raynpu.config.layers import Tree
from raynpu.planner import memory, timing
from raynpu.planner.layout import Layout

_MAX_WORKERS = 16384
_DEGREES = (1, 2, 4, 8, 16, 32, 64)
_ZERO = {"name": "deepspeed"}
_FSDP = {"name": "fsdp"}
# Step times within this fraction of the best count as equal, and the simpler layout comes first.
_ALIKE = 0.02


def fastest_layouts(current: Layout, axes: set[str], rates: timing.Rates) -> list[Layout]:
    """Returns the fastest layout that fits for each combination of engine and parallel degrees, fastest first.

    `axes` names the settings of context, expert and pipeline parallelism that the task allows.
    """
    best: dict[tuple[str, str | int], tuple[float, Layout]] = {}
    for settings in [*_data_parallel_settings(current), *_model_parallel_settings(current, axes)]:
        for layout in _fitting_layouts(current, settings):
            kind = (layout.engine.label, layout.engine.shard_over)
            seconds = timing.seconds_per_step(layout, rates)
            if seconds is not None and (kind not in best or seconds < best[kind][0]):
                best[kind] = seconds, layout
    fastest = min((seconds for seconds, _ in best.values()), default=1.0)
    order = sorted(best.values(), key=lambda each: (max(each[0] / fastest, 1 + _ALIKE), len(each[1].engine.degrees)))
    return [layout for _, layout in order]


def simplest_layout(current: Layout, axes: set[str]) -> Layout | None:
    """Returns the layout that fits with the least extra work, doubling the workers until one does, or None."""
    trial = current
    offloaded = _ZERO | {"zero_stage": 3, "offload_optimizer": True}
    while trial.workers <= _MAX_WORKERS:
        tiers = [_data_parallel_settings(trial), list(_model_parallel_settings(trial, axes))]
        if not current.model.needs_whole_tensors:
            tiers.append([offloaded, offloaded | {"offload_parameters": True}])
        for tier in tiers:
            for recompute, settings in product(_recompute_options(trial), tier):
                layouts = _micro_batch_layouts(trial, settings | {"activation_checkpointing": recompute})
                if found := next(filter(memory.fits, layouts), None):
                    return found
        trial = replace(trial, workers=2 * trial.workers)
    return None


def overrides(current: Layout, other: Layout) -> list[str]:
    """Returns the `key=value` overrides that turn the `current` layout into the `other`."""

    def settings(layout: Layout) -> Tree:
        engine = {f"engine.{name}": value for name, value in layout.engine}
        return {"cluster.workers": layout.workers, **engine, "train.micro_batch_size": layout.micro_batch_limit}

    now = settings(current)
    changed = {name: value for name, value in settings(other).items() if value != now[name]}
    return [f"{name}={'null' if value is None else str(value).lower()}" for name, value in changed.items()]


def _fitting_layouts(current: Layout, settings: Tree) -> Iterator[Layout]:
    """Yields the layouts with these settings that fit in memory and may be the fastest.

    More recomputation pays only if it allows a larger micro-batch. A smaller micro-batch pays only in a pipeline.
    """
    largest = 0
    for recompute in _recompute_options(current):
        tried = largest
        for layout in _micro_batch_layouts(current, settings | {"activation_checkpointing": recompute}):
            if layout.batch.micro_batch_size <= tried:
                break
            if memory.fits(layout):
                largest = max(largest, layout.batch.micro_batch_size)
                yield layout
                if layout.engine.pipeline_parallel == 1:
                    break


def _data_parallel_settings(layout: Layout) -> list[Tree]:
    """Returns the engine settings that use data parallelism alone, from the least sharding to the most."""
    if layout.model.needs_whole_tensors:
        return [{}]
    spans_nodes = layout.workers > layout.config.cluster.node_devices
    sharded = [_FSDP | {"shard_over": "node"}, _FSDP] if spans_nodes else [_FSDP]
    return [{}, _ZERO | {"zero_stage": 1}, _ZERO | {"zero_stage": 2}, *sharded]


def _model_parallel_settings(layout: Layout, axes: set[str]) -> Iterator[Tree]:
    """Yields the valid FSDP settings with model parallelism, fewer pipeline stages and lower degrees first."""
    model = layout.model
    anatomy = layout.model.anatomy
    node = layout.config.cluster.node_devices
    if model.needs_whole_tensors:
        return
    counts = layout.config.cluster.worker_range or (1, 1)
    counts = counts if counts[0] == layout.workers else (layout.workers, layout.workers)
    tensors = [degree for degree in model.tensor_parallel_degrees if node % degree == 0]
    stages, contexts, experts = (
        _DEGREES if anatomy and f"{axis}_parallel" in axes else (1,) for axis in ("pipeline", "context", "expert")
    )
    for stage, context, expert, tensor in product(stages, contexts, experts, tensors):
        degrees = {"tensor": tensor, "context": context, "expert": expert, "pipeline": stage}
        settings: Tree = _FSDP | {f"{axis}_parallel": degree for axis, degree in degrees.items()}
        engine = layout.engine.model_copy(update=settings)
        if not engine.degrees or any(count % engine.replica_workers for count in counts):
            continue
        if anatomy and (anatomy.heads % (tensor * context) or anatomy.experts % expert):
            continue
        spans = ["all", "node"] if layout.workers // stage > max(node, expert) else ["all"]
        for span, chunks in product(spans, (1, 2, 4) if stage > 1 else (1,)):
            if anatomy is None or stage * chunks <= len(anatomy.layers):
                yield settings | {"shard_over": span, "pipeline_chunks": chunks}


def _recompute_options(layout: Layout) -> list[bool | float | Literal["selective"]]:
    """Returns the values of `engine.activation_checkpointing` to try, from the least recomputation to the most."""
    if not layout.model.cost.layer_input:
        return [layout.engine.activation_checkpointing]
    return [False, "selective", True] if layout.model.anatomy else [False, True]


def _micro_batch_layouts(current: Layout, settings: Tree) -> Iterator[Layout]:
    """Yields the layout with these settings at each micro-batch size, halving from the config's size down to 1."""
    compiles = current.engine.compile and settings.get("zero_stage") != 3
    engine = current.engine.model_copy(update=NO_PARALLELISM | {"name": "ddp", "compile": compiles} | settings)
    size = replace(current, engine=engine, micro_batch_limit=None).batch.largest_share
    size = min(size, current.config.train.micro_batch_size or size)
    while size:
        yield replace(current, engine=engine, micro_batch_limit=size)
        size //= 2
