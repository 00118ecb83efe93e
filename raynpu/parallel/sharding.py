"""Shards a model with torch's FSDP2, each part over the ranks that hold that same part."""

from itertools import pairwise
from typing import Any

import torch
from torch import nn

from raynpu.errors import InputError
from raynpu.parallel.mesh import Meshes


def shard(
    wrapper: Any, blocks: list[nn.Module], experts: list[nn.Module], meshes: Meshes, dtype: torch.dtype, repeats: int
) -> list[Any]:
    """Returns the modules that are gathered one at a time. Their gradients are summed over the ranks, not averaged.

    The meshes differ in size, so averages would weight the parts differently. `repeats` ranks have the same gradient of
    a weight that tensor parallelism leaves whole.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import DTensor

    for name, parameter in wrapper.model.named_parameters():
        if parameter.ndim == 0:
            raise InputError(f"engine.name=fsdp cannot shard {name}, which has no axis. Give it the shape [1].")
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise InputError(f"engine.name=fsdp replaces {name} by its shard, which drops its hooks. Use ddp.")
    # Rotary tables and other inputs stay in fp32, as under the other engines.
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    rest = set(wrapper.parameters()).difference(*(block.parameters() for block in blocks))
    own: dict[Any, Any] = {block: block.parameters() for block in blocks} | {wrapper: rest}
    divided = {unit for unit, weights in own.items() if any(isinstance(weight, DTensor) for weight in weights)}
    units: list[Any] = [*experts, *blocks, wrapper]
    head = getattr(wrapper.model, "get_output_embeddings", lambda: None)()
    for unit in units:
        mesh = (
            meshes.data_beside_expert
            if unit in experts
            else meshes.data_beside_tensor
            if unit in divided
            else meshes.data
        )
        # Sharding gives it another class.
        is_embedding = type(unit) is nn.Embedding
        # The output layer's backward pass follows at once.
        fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=False if unit is head else None)
        # Not every HCCL has an averaging reduction.
        unit.set_force_sum_reduction_for_comms(True)
        unit.set_gradient_divide_factor(1.0 if unit in divided else float(repeats))
        unit.set_unshard_in_backward(not is_embedding)
    return units


def gather_ahead(model: nn.Module, units: list[Any]) -> None:
    """Each layer of a stack starts gathering the next. Left alone, FSDP overlaps that only while the host is ahead.

    Every layer must run whenever the one before it does, or its gathered weights would go stale.
    """
    sharded = set(units)
    for stack in model.modules():
        if isinstance(stack, nn.ModuleList) and sharded.issuperset(stack):
            layers: list[Any] = list(stack)
            for layer, following in pairwise(layers):
                layer.set_modules_to_forward_prefetch([following])
