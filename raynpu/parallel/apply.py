"""Applies kernels, parallelism, activation checkpointing, compilation and FSDP to a model, in the order that works."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import nn

from raynpu.accelerators.base import DTYPES, Accelerator
from raynpu.distributed.meta_init import materialize
from raynpu.distributed.torch_private import allocate_meta_tensors
from raynpu.distributed.world import World
from raynpu.kernels.selection import intersect_across_ranks, select_kernels
from raynpu.models.division import Stage
from raynpu.models.routing import Routing
from raynpu.models.spec import ModelSpec
from raynpu.parallel.mesh import Meshes, build_meshes
from raynpu.parallel.offload import ActivationOffload
from raynpu.parallel.sharding import prefetch_next_layers, shard
from raynpu.plugins import is_import_path

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule

T = TypeVar("T")
Forward = Callable[[nn.Module], T]


class ForwardWrapper(nn.Module):
    """Runs any function of the model as a forward pass, so that an engine's hooks enclose it."""

    def __init__(self, model: nn.Module, accelerator: Accelerator, precision: str) -> None:
        super().__init__()
        self.model = model
        self._accelerator = accelerator
        self._precision = precision
        self.offload: ActivationOffload | None = None

    def forward(self, function: Forward[T]) -> T:
        offloading = self.offload.forward_pass() if self.offload else nullcontext()
        # DeepSpeed switches off an autocast that encloses its engine.
        with self._accelerator.autocast(self._precision), offloading:
            return function(self.model)


@dataclass(frozen=True)
class ParallelModel:
    """A model that `parallelize` has transformed, with what an engine must know about it."""

    model: nn.Module
    wrapper: ForwardWrapper
    # The parameters' full shapes, before any sharding.
    shapes: dict[str, tuple[int, ...]]
    # The modules that FSDP gathers one at a time; none without FSDP.
    fsdp_units: list[FSDPModule]
    fused_ops: list[str]
    routing: Routing | None
    stage: Stage | None
    # The stacked expert weights that expert parallelism has split over the ranks.
    divided_experts: frozenset[str]
    # How many ranks compute the same loss. Their gradients are summed.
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
    """Transforms the model in place, as the config's `engine` section asks.

    The model must have its adapters already, since they decide which parameters train and what those are called. DDP
    and ZeRO wrap the result later, in their engines, since they need the optimizer or its parameters.
    """
    engine = spec.config.engine
    accelerator = world.accelerator
    wrapper = ForwardWrapper(model.float(), accelerator, precision)
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    meshes = build_meshes(world, engine) if use_fsdp else None

    routing = spec.routing(model, accelerator)
    fused_ops = apply_kernels(model, spec, accelerator, precision, warn, undo, world)
    if engine.is_ddp and precision != "fp32":
        for weight in spec.castable_weights(model):
            materialize(weight, weight.detach().to(DTYPES[precision]))
    # Sharded weights are flat, and an NPU has layouts of its own.
    if spec.channels_last and engine.fused_ops and engine.is_ddp and accelerator.kind != "npu":
        model.to(memory_format=torch.channels_last)
    stage = _apply_parallelism(model, spec, meshes, DTYPES[precision]) if meshes and engine.degrees else None
    if routing:
        routing.keep_routers_in(model)
    if engine.activation_checkpointing:
        spec.checkpoint_activations(model)
    # A CPU's activations are in host memory already.
    if engine.offload_activations and accelerator.kind != "cpu":
        wrapper.offload = ActivationOffload(accelerator, model)
    if engine.compile:
        spec.compile(model, accelerator.compile_backend)
    if meshes is None:
        return ParallelModel(model, wrapper, shapes, [], fused_ops, routing, None, frozenset(), 1)
    # Each tensor-parallel rank computes either a part of a replicated weight's gradient, or all of it.
    parts = engine.tensor_parallel if engine.tensor_parallel > 1 and spec.division.has_partial_gradients else 1
    experts = spec.division.expert_modules(model) if engine.expert_parallel * engine.tensor_parallel > 1 else []
    units = shard(wrapper, spec.blocks(model), experts, meshes, DTYPES[precision], engine.tensor_parallel // parts)
    if accelerator.kind != "cpu" and stage is None and not is_import_path(spec.config.task):
        prefetch_next_layers(model, units)
    if wrapper.offload:
        wrapper.offload.leave_gathered_weights(units)
    if any(parameter.is_meta for parameter in wrapper.parameters()):
        allocate_meta_tensors(wrapper, accelerator.device)
    stacks = {weight for module in experts for weight in module.parameters() if engine.expert_parallel > 1}
    divided = frozenset(name for name, weight in model.named_parameters() if weight in stacks)
    return ParallelModel(
        model, wrapper, shapes, units, fused_ops, routing, stage, divided, engine.context_parallel * parts
    )


def _apply_parallelism(model: nn.Module, spec: ModelSpec, meshes: Meshes, dtype: torch.dtype) -> Stage | None:
    """Applies context, tensor, expert and pipeline parallelism. Returns this rank's pipeline stage, if any."""
    division = spec.division
    if meshes.context_group is not None:
        division.apply_context_parallel(model, meshes.context_group)
    if meshes.tensor is not None:
        division.apply_tensor_parallel(model, meshes.tensor)
    if meshes.expert_group is not None:
        division.apply_expert_parallel(model, meshes.expert_group)
    return division.apply_pipeline_parallel(model, meshes.links, dtype) if meshes.links else None


def apply_kernels(
    model: nn.Module,
    spec: ModelSpec,
    accelerator: Accelerator,
    precision: str,
    warn: Callable[[str], None],
    undo: ExitStack,
    world: World | None = None,
) -> list[str]:
    """Selects the device's fused operators and swaps them into the model. Returns the names to report."""
    if not spec.config.engine.fused_ops:
        return []
    kernels = select_kernels(spec.config, accelerator, precision, warn, spec.wanted_kernels(model))
    if world is not None:
        kernels = intersect_across_ranks(kernels, world, warn)
    return spec.apply_kernels(model, kernels, undo)
