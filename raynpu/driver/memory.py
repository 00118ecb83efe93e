"""What one device must hold under a layout, and the cheapest layout that fits. docs/scaling.md has the arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from torch import nn

from raynpu.config.schema import Config, EngineConfig
from raynpu.data.batch_layout import BatchLayout
from raynpu.models.spec import SampleCost
from raynpu.tasks.base import Task

NODE_DEVICES = 8
# The rest is left to the runtime, the collectives' buffers and fragmentation.
USABLE_SHARE = 0.85
_USUAL_MEMORY_GB = {"npu": 64, "auto": 64, "cuda": 80}
_MOST_WORKERS = 16384


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    trainable: int
    optimizer_state: int
    largest_tensor: int
    # The most parameters that FSDP gathers at once.
    largest_block: int
    cost: SampleCost
    tensor_parallel_degrees: list[int]
    # Whether the optimizer works under DDP alone.
    needs_whole_tensors: bool = False
    # The parameters that a LoRA run does not save, and those of them that DDP holds in the working precision.
    in_base: int = 0
    narrowable: int = 0


@dataclass(frozen=True)
class ParallelLayout:
    engine: EngineConfig
    workers: int
    micro_batch_limit: int | None


def size_of(task: Task, meta_model: nn.Module, optimizer_state: int, needs_whole_tensors: bool) -> ModelSize:
    parameters, blocks = list(meta_model.parameters()), [set(block.parameters()) for block in task.blocks(meta_model)]
    blocks.append(set(parameters).difference(*blocks))
    spec, frozen = task.model_spec, sum(parameter.numel() for parameter in parameters if not parameter.requires_grad)
    return ModelSize(
        parameters=sum(parameter.numel() for parameter in parameters),
        trainable=sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        optimizer_state=optimizer_state,
        largest_tensor=max((parameter.numel() for parameter in parameters), default=0),
        largest_block=max(sum(parameter.numel() for parameter in block) for block in blocks),
        cost=task.model_spec.sample_cost(),
        tensor_parallel_degrees=task.model_spec.division.tensor_parallel_degrees(),
        needs_whole_tensors=needs_whole_tensors,
        in_base=frozen if spec.lora else 0,
        narrowable=sum(weight.numel() for weight in spec.narrowable_weights(meta_model)),
    )


def estimate_mb(config: Config[Any, Any], model: ModelSize, layout: ParallelLayout) -> dict[str, float]:
    """`precision: auto` counts as half precision unless the device is the CPU."""
    engine, on_cpu = layout.engine, config.cluster.device == "cpu"
    working = 4 if engine.precision == "fp32" or (engine.precision == "auto" and on_cpu) else 2
    sizes = (_under_zero if engine.stage else _under_torch)(model, layout, working, on_cpu)
    batch = BatchLayout(config.train.batch_size, layout.workers // engine.tensor_parallel, layout.micro_batch_limit)
    kept = model.cost.activations(engine.activation_checkpointing, engine.tensor_parallel)
    sizes["activations"] = kept * batch.micro_batch_size * working
    if not engine.fused_ops:
        # The logits, their fp32 log-probabilities and the gradient of those.
        sizes["activations"] += model.cost.logits * batch.micro_batch_size * (working + 8)
    saved = model.parameters - model.in_base
    if on_cpu:
        # A checkpoint's copy is in host memory, which is a CPU worker's own.
        sizes["checkpoint"] = 4 * (saved + model.optimizer_state) / _span(layout)
    if config.train.ema_decay and (on_cpu or not engine.offload_optimizer):
        sizes["average"] = 4 * saved / (1 if engine.is_ddp else _span(layout))
    return {name: size / 2**20 for name, size in (sizes | {"total": sum(sizes.values())}).items()}


def _under_torch(model: ModelSize, layout: ParallelLayout, working: int, on_cpu: bool) -> dict[str, float]:
    """DDP and FSDP keep fp32 weights, and narrow them as they go."""
    narrow = model.narrowable if working == 2 and layout.engine.is_ddp else 0
    if layout.engine.name == "fsdp":
        # A block and the next one are gathered, and a block's gradient waits for its reduction.
        shares, buffers = _span(layout), model.largest_block * (2 * working + 4)
    else:
        shares, buffers = 1, 4 * model.largest_tensor + (2 * (model.parameters - narrow) if working == 2 else 0)
    return {
        "weights": (4 * model.parameters - 2 * narrow) / shares,
        "gradients": 4 * model.trainable / shares,
        "optimizer": 4 * model.optimizer_state / shares,
        "buffers": buffers,
    }


def _under_zero(model: ModelSize, layout: ParallelLayout, working: int, on_cpu: bool) -> dict[str, float]:
    """ZeRO keeps working weights, and counts their fp32 master as the optimizer's."""
    engine, workers = layout.engine, layout.workers
    has_optimizer, has_weights = (on_cpu or not away for away in (engine.offload_optimizer, engine.offload_parameters))
    has_master = engine.stage < 3 or working < 4
    # Before stage 3, a rank's whole share of the gradient is copied to fp32 for the update.
    widened = 4 / workers if engine.stage < 3 else 0
    return {
        "weights": working * model.parameters / (workers if engine.stage == 3 else 1) * has_weights,
        "gradients": model.trainable * (working * (engine.stage == 1) + (working / workers + widened) * has_optimizer),
        "optimizer": 4 * (model.trainable * has_master + model.optimizer_state) / workers * has_optimizer,
        "buffers": model.largest_tensor * (2 * working + 4),
    }


def _span(layout: ParallelLayout) -> int:
    return layout.engine.shard_span(layout.workers, NODE_DEVICES)


def device_memory_gb(config: Config[Any, Any]) -> float | None:
    return config.cluster.device_memory_gb or _USUAL_MEMORY_GB.get(config.cluster.device)


def fits(config: Config[Any, Any], model: ModelSize, layout: ParallelLayout) -> bool:
    capacity = device_memory_gb(config)
    return capacity is None or estimate_mb(config, model, layout)["total"] <= USABLE_SHARE * capacity * 1024


def suggest(config: Config[Any, Any], model: ModelSize, current: ParallelLayout) -> list[str] | None:
    """The overrides that give the cheapest layout that fits: the fewest workers, then the least extra work."""
    workers = current.workers
    while workers <= _MOST_WORKERS:
        for layout in _by_cost(config, model, workers):
            if fits(config, model, layout):
                return _overrides(current, layout)
        workers *= 2
    return None


def _by_cost(config: Config[Any, Any], model: ModelSize, workers: int) -> Iterator[ParallelLayout]:
    plain = {"name": "ddp", "tensor_parallel": 1, "shard_over": "all", "offload_optimizer": False}
    base = config.engine.model_dump() | plain | {"offload_parameters": False, "compile": False}
    zero, fsdp = {"name": "deepspeed"}, {"name": "fsdp"}
    sharded: list[dict[str, Any]] = [{}, zero | {"zero_stage": 1}, zero | {"zero_stage": 2}]
    sharded += [fsdp | {"shard_over": "node"}, fsdp] if workers > NODE_DEVICES else [fsdp]
    least, most = config.cluster.worker_range or (1, 1)
    degrees = [n for n in model.tensor_parallel_degrees if n > 1 and math.gcd(workers, NODE_DEVICES) % n == 0]
    split = [fsdp | {"tensor_parallel": degree} for degree in degrees if least == most]
    offloaded = zero | {"zero_stage": 3, "offload_optimizer": True}
    recomputing = [False, True] if model.cost.layers else [config.engine.activation_checkpointing]
    tiers = [sharded, split, [offloaded, offloaded | {"offload_parameters": True}]]
    for engines in [sharded[:1]] if model.needs_whole_tensors else tiers:
        for recompute, change in product(recomputing, engines):
            engine = EngineConfig(**base | change | {"activation_checkpointing": recompute})
            size = BatchLayout(config.train.batch_size, workers // engine.tensor_parallel).largest_share
            size = min(size, config.train.micro_batch_size or size)
            while size:
                yield ParallelLayout(engine, workers, size)
                size //= 2


def _overrides(current: ParallelLayout, better: ParallelLayout) -> list[str]:
    def settings(layout: ParallelLayout) -> dict[str, Any]:
        engine = {f"engine.{name}": value for name, value in layout.engine}
        return {"cluster.workers": layout.workers, **engine, "train.micro_batch_size": layout.micro_batch_limit}

    now = settings(current)
    return [f"{name}={str(value).lower()}" for name, value in settings(better).items() if value != now[name]]
