"""Every transformation of a model, in the one order in which they work together."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from raynpu.accelerators.base import DTYPES, Accelerator
from raynpu.distributed.meta_init import give_values
from raynpu.distributed.world import World
from raynpu.kernels.selection import common_to_all_ranks, select_kernels
from raynpu.models.division import Stage
from raynpu.models.routing import Routing
from raynpu.models.spec import ModelSpec
from raynpu.parallel.mesh import Meshes, build_meshes
from raynpu.parallel.sharding import gather_ahead, shard
from raynpu.plugins import is_import_path

Forward = Callable[[nn.Module], Any]


class ForwardWrapper(nn.Module):
    """Runs any function of the model as a forward pass, so that an engine's hooks enclose it."""

    def __init__(self, model: nn.Module, accelerator: Accelerator, precision: str) -> None:
        super().__init__()
        self.model = model
        self._accelerator = accelerator
        self._precision = precision

    def forward(self, function: Forward) -> Any:
        # DeepSpeed switches off an autocast that encloses its engine.
        with self._accelerator.autocast(self._precision):
            return function(self.model)


@dataclass(frozen=True)
class ParallelModel:
    model: nn.Module
    wrapper: ForwardWrapper
    # Of the whole parameters.
    shapes: dict[str, tuple[int, ...]]
    # The modules that FSDP gathers one at a time; none without FSDP.
    fsdp_units: list[Any]
    fused_ops: list[str]
    routing: Routing | None
    stage: Stage | None
    # The parameters of which this rank has some of the experts.
    divided_experts: frozenset[str]
    # So many ranks compute the same loss, and their gradients are added up.
    ranks_sharing_loss: int


def parallelize(
    model: nn.Module,
    spec: ModelSpec,
    world: World,
    precision: str,
    use_fsdp: bool,
    warn: Callable[[str], None],
    undo: ExitStack,
) -> ParallelModel:
    """The model has its adapters already, since they decide which parameters train and what those are called.

    DDP and ZeRO wrap the result in their engines, since they need the optimizer or its parameters.
    """
    engine = spec.config.engine
    accelerator = world.accelerator
    wrapper = ForwardWrapper(model.float(), accelerator, precision)
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    meshes = build_meshes(world, engine) if use_fsdp else None

    routing = spec.routing(model, accelerator)
    fused_ops = apply_kernels(model, spec, accelerator, precision, warn, undo, world)
    if engine.is_ddp and precision != "fp32":
        for weight in spec.narrowable_weights(model):
            give_values(weight, weight.detach().to(DTYPES[precision]))
    # Sharded weights are flat, and an NPU has layouts of its own.
    if spec.channels_last and engine.fused_ops and engine.is_ddp and accelerator.kind != "npu":
        model.to(memory_format=torch.channels_last)
    stage = _divide(model, spec, meshes, DTYPES[precision]) if meshes and engine.degrees else None
    if routing:
        routing.keep_routers_in(model)
    if engine.activation_checkpointing:
        spec.checkpoint_activations(model)
    if engine.compile:
        spec.compile(model, accelerator.compile_backend)
    if meshes is None:
        return ParallelModel(model, wrapper, shapes, [], fused_ops, routing, None, frozenset(), 1)
    # Of a tensor-parallel group, each rank has either a part of an undivided weight's gradient or all of it.
    parts = engine.tensor_parallel if engine.tensor_parallel > 1 and spec.division.has_partial_gradients else 1
    experts = spec.division.expert_modules(model) if engine.expert_parallel * engine.tensor_parallel > 1 else []
    units = shard(wrapper, spec.blocks(model), experts, meshes, DTYPES[precision], engine.tensor_parallel // parts)
    if accelerator.kind != "cpu" and stage is None and not is_import_path(spec.config.task):
        gather_ahead(model, units)
    if any(parameter.is_meta for parameter in wrapper.parameters()):
        wrapper._apply(lambda tensor: torch.zeros_like(tensor, device=accelerator.device) if tensor.is_meta else tensor)
    stacks = {weight for module in experts for weight in module.parameters() if engine.expert_parallel > 1}
    divided = frozenset(name for name, weight in model.named_parameters() if weight in stacks)
    return ParallelModel(
        model, wrapper, shapes, units, fused_ops, routing, stage, divided, engine.context_parallel * parts
    )


def _divide(model: nn.Module, spec: ModelSpec, meshes: Meshes, dtype: torch.dtype) -> Stage | None:
    division = spec.division
    if meshes.context_group is not None:
        division.divide_context(model, meshes.context_group)
    if meshes.tensor is not None:
        division.divide_tensors(model, meshes.tensor)
    if meshes.expert_group is not None:
        division.divide_experts(model, meshes.expert_group)
    return division.divide_layers(model, meshes.links, dtype) if meshes.links else None


def apply_kernels(
    model: nn.Module,
    spec: ModelSpec,
    accelerator: Accelerator,
    precision: str,
    warn: Callable[[str], None],
    undo: ExitStack,
    world: World | None = None,
) -> list[str]:
    if not spec.config.engine.fused_ops:
        return []
    kernels = select_kernels(spec.config, accelerator, precision, warn, spec.wanted_kernels(model))
    if world is not None:
        kernels = common_to_all_ranks(kernels, world, warn)
    return spec.apply_kernels(model, kernels, undo)
