"""Differentiable collectives. The backward pass of each is its transpose.

As a result, the ranks' gradients add up to the gradient of the sum of their losses, whatever they exchange.
"""

from collections.abc import Callable
from dataclasses import dataclass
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
def all_to_all(values: Tensor, group: ProcessGroup) -> Tensor:
    """Exchanges equal parts of the first axis."""
    exchange = partial(_all_to_all, group=group)
    return _Collective.apply(values, exchange, exchange)


class PendingAllToAll:
    """An all-to-all of uneven parts of the first axis, which runs beside whatever is launched before `result`.

    The backward pass mirrors that: it starts its exchange where `result` was called, and waits where this was created.
    """

    def __init__(self, values: Tensor, group: ProcessGroup, sent: list[int], received: list[int]) -> None:
        self._transfer = _Transfer(group, sent, received)
        self._link = _Start.apply(values, self._transfer)

    def result(self) -> Tensor:
        """Makes the device's stream wait for the exchange, and returns what has arrived. Call this once."""
        return _Finish.apply(self._link, self._transfer)


@dataclass
class _Transfer:
    """Holds the buffers of an all-to-all, in either direction, while it runs."""

    group: ProcessGroup
    sent: list[int]
    received: list[int]
    _running: tuple[dist.Work, Tensor, Tensor] | None = None

    def start(self, values: Tensor, sent: list[int], received: list[int]) -> None:
        values = values.detach().contiguous()
        result = values.new_empty(sum(received), *values.shape[1:])
        work = dist.all_to_all_single(result, values, received, sent, group=self.group, async_op=True)
        assert work is not None
        self._running = work, values, result

    def finish(self) -> Tensor:
        assert self._running is not None
        work, _, result = self._running
        self._running = None
        work.wait()
        return result


class _Start(torch.autograd.Function):
    """Starts a transfer. Its empty result only links it to `_Finish` in autograd's graph."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        transfer.start(values, transfer.sent, transfer.received)
        return values.new_empty(0)

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor, None]:
        return ctx.transfer.finish(), None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        return transfer.finish()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.transfer.start(gradient, ctx.transfer.received, ctx.transfer.sent)
        return gradient.new_empty(0), None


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


def _all_to_all(values: Tensor, group: ProcessGroup) -> Tensor:
    result = values.new_empty(values.shape)
    dist.all_to_all_single(result, values.contiguous(), group=group)
    return result
