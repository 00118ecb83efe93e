"""Differentiable collectives. The backward pass of each is its transpose.

As a result, the ranks' gradients add up to the gradient of the sum of their losses, whatever they exchange.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

_Exchange = Callable[[Tensor], Tensor]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, exchange: _Exchange, transpose: _Exchange) -> Tensor:
        ctx.transpose = transpose
        return exchange(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(gradient), None, None


@torch.compiler.disable
def all_reduce(values: Tensor, group: ProcessGroup) -> Tensor:
    add_up = partial(_all_reduce, group=group)
    return _Collective.apply(values, add_up, add_up)


@torch.compiler.disable
def gather_tokens(values: Tensor, group: ProcessGroup) -> Tensor:
    """All-gathers tensors of shape [rows, tokens, ...] along the token axis."""
    return _Collective.apply(values, partial(_gather, group=group), partial(_reduce_scatter, group=group))


@torch.compiler.disable
def reduce_scatter_tokens(values: Tensor, group: ProcessGroup) -> Tensor:
    """Sums tensors of shape [rows, tokens, ...] over the ranks, and returns this rank's part of the tokens."""
    return _Collective.apply(values, partial(_reduce_scatter, group=group), partial(_gather, group=group))


@torch.compiler.disable
def all_to_all(
    values: Tensor, group: ProcessGroup, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """Exchanges parts of the first axis. They are equal unless `sent` and `received` give their lengths."""
    there = partial(_all_to_all, group, sent, received)
    back = partial(_all_to_all, group, received, sent)
    return _Collective.apply(values, there, back)


def _all_reduce(values: Tensor, group: ProcessGroup) -> Tensor:
    total = values.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _gather(values: Tensor, group: ProcessGroup) -> Tensor:
    parts = values.new_empty(group.size() * len(values), *values.shape[1:])
    dist.all_gather_into_tensor(parts, values.contiguous(), group=group)
    return parts.unflatten(0, (group.size(), -1)).transpose(0, 1).flatten(1, 2)


def _reduce_scatter(values: Tensor, group: ProcessGroup) -> Tensor:
    parts = values.unflatten(1, (group.size(), -1)).transpose(0, 1).contiguous()
    own = torch.empty_like(parts[0])
    dist.reduce_scatter_tensor(own, parts.flatten(0, 1), group=group)
    return own


def _all_to_all(group: ProcessGroup, sent: list[int] | None, received: list[int] | None, values: Tensor) -> Tensor:
    result = values.new_empty(len(values) if received is None else sum(received), *values.shape[1:])
    dist.all_to_all_single(result, values.contiguous(), received, sent, group=group)
    return result
