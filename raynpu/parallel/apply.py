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
from raynpu.errors import InputError
from raynpu.kernels.interface import Kernels
from raynpu.kernels.selection import select_kernels
from raynpu.models.spec import ModelSpec
from raynpu.parallel.mesh import Meshes, build_meshes

Forward = Callable[[nn.Module], Any]


class ForwardWrapper(nn.Module):
    """Runs any function of the model as a forward pass, so that an engine's hooks enclose it."""

    def __init__(self, model: nn.Module, accelerator: Accelerator, precision: str) -> None:
        super().__init__()
        self.model, self._accelerator, self._precision = model, accelerator, precision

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
    engine, accelerator = spec.config.engine, world.accelerator
    wrapper = ForwardWrapper(model.float(), accelerator, precision)
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    meshes = build_meshes(world, engine) if use_fsdp else None

    fused_ops = apply_kernels(model, spec, accelerator, precision, warn, undo)
    if engine.is_ddp and precision != "fp32":
        for weight in spec.narrowable_weights(model):
            give_values(weight, weight.detach().to(DTYPES[precision]))
    # Sharded weights are flat, and an NPU has layouts of its own.
    if spec.channels_last and engine.fused_ops and engine.is_ddp and accelerator.kind != "npu":
        model.to(memory_format=torch.channels_last)
    if meshes and meshes.tensor is not None:
        from torch.distributed.tensor.parallel import parallelize_module

        parallelize_module(model, meshes.tensor, spec.tensor_parallel_plan(model), src_data_rank=None)
    if engine.activation_checkpointing:
        spec.checkpoint_activations(model)
    if engine.compile:
        spec.compile(model, accelerator.compile_backend)
    units = _apply_fsdp(wrapper, spec.blocks(model), meshes, precision, accelerator.device) if meshes else []
    return ParallelModel(model, wrapper, shapes, units, fused_ops)


def apply_kernels(
    model: nn.Module,
    spec: ModelSpec,
    accelerator: Accelerator,
    precision: str,
    warn: Callable[[str], None],
    undo: ExitStack,
) -> list[str]:
    if not spec.config.engine.fused_ops:
        return []
    has_use = spec.uses_fused_operators or not accelerator.has_fused_operators
    kernels = select_kernels(spec.config, accelerator, precision, warn) if has_use else Kernels()
    return spec.apply_kernels(model, kernels, undo)


def _apply_fsdp(
    wrapper: ForwardWrapper, blocks: list[nn.Module], meshes: Meshes, precision: str, device: torch.device
) -> list[Any]:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import DTensor

    for name, parameter in wrapper.model.named_parameters():
        if parameter.ndim == 0:
            raise InputError(f"engine.name=fsdp cannot shard {name}, which has no axis. Give it the shape [1].")
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise InputError(f"engine.name=fsdp replaces {name} by its shard, which drops its hooks. Use ddp.")
    # Rotary tables and other inputs stay in fp32, as under the other engines.
    policy = MixedPrecisionPolicy(DTYPES[precision], torch.float32, cast_forward_inputs=False)
    units: list[Any] = [*blocks, wrapper]
    for unit in units:
        is_divided = unit is not wrapper and any(isinstance(parameter, DTensor) for parameter in unit.parameters())
        fully_shard(unit, mesh=meshes.data_beside_tensor if is_divided else meshes.data, mp_policy=policy)
        # Not every HCCL has an averaging reduction.
        unit.set_force_sum_reduction_for_comms(True)
        unit.set_unshard_in_backward(type(unit) is not nn.Embedding)
    if any(parameter.is_meta for parameter in wrapper.parameters()):
        wrapper._apply(lambda tensor: torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor)
    return units
