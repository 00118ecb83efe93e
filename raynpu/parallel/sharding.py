"""Shards a model with torch's FSDP2. Each module is sharded over the ranks that hold the same part of it."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from raynpu.distributed.torch_private import has_gradient_hooks
from raynpu.errors import InputError
from raynpu.parallel.mesh import Meshes

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule


def shard(
    wrapper: Any, blocks: list[nn.Module], experts: list[nn.Module], meshes: Meshes, dtype: torch.dtype, repeats: int
) -> list[FSDPModule]:
    """Applies FSDP to the experts, the blocks and the wrapper, and returns those units.

    Gradients are summed over the ranks: the meshes differ in size, so averages would weight the units differently.
    `repeats` is the number of ranks that compute the same gradient for a weight that tensor parallelism leaves whole.
    """
    from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import DTensor

    for name, parameter in wrapper.model.named_parameters():
        if parameter.ndim == 0:
            raise InputError(f"engine.name=fsdp cannot shard {name}, which has no axis. Give it the shape [1].")
        if has_gradient_hooks(parameter):
            raise InputError(f"engine.name=fsdp replaces {name} by its shard, which drops its hooks. Use ddp.")
    # Rotary tables and other inputs stay in fp32, as under the other engines.
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    rest = set(wrapper.parameters()).difference(*(block.parameters() for block in blocks))
    own = {block: set(block.parameters()) for block in blocks} | {wrapper: rest}
    divided = {unit for unit, weights in own.items() if any(isinstance(weight, DTensor) for weight in weights)}
    units: list[FSDPModule] = []
    head = getattr(wrapper.model, "get_output_embeddings", lambda: None)()
    for unit in [*experts, *blocks, wrapper]:
        mesh = (
            meshes.data_beside_expert
            if unit in experts
            else meshes.data_beside_tensor
            if unit in divided
            else meshes.data
        )
        # `fully_shard` changes the module's class, so this is read first.
        is_embedding = type(unit) is nn.Embedding
        # The output layer stays gathered, since its backward pass follows at once.
        fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=False if unit is head else None)
        assert isinstance(unit, FSDPModule)
        # Not every HCCL has an averaging reduction.
        unit.set_force_sum_reduction_for_comms(True)
        unit.set_gradient_divide_factor(1.0 if unit in divided else float(repeats))
        unit.set_unshard_in_backward(not is_embedding)
        units.append(unit)
    return units


def prefetch_next_layers(model: nn.Module, units: list[FSDPModule]) -> None:
    """Makes each layer of a stack prefetch the next layer's weights in the forward pass.

    By default FSDP overlaps that all-gather only while the host runs ahead of the device. Every layer must run whenever
    the one before it does, or its gathered weights would go stale.
    """
    sharded = set(units)
    for stack in model.modules():
        if isinstance(stack, nn.ModuleList) and sharded.issuperset(stack):
            layers: list[Any] = list(stack)
            for layer, following in pairwise(layers):
                layer.set_modules_to_forward_prefetch([following])
