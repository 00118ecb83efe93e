"""Sends tokens to the ranks that hold their experts and back, in chunks that travel while others are multiplied.

The rows that one rank sends to another are sorted by expert, and cut at fixed shares of their number. So a chunk
touches only some of the receiver's experts, and the share of the bytes that is overlapped holds for any load.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed import ProcessGroup

from raynpu.distributed.differentiable import PendingAllToAll

Integers = NDArray[np.int64]
Permute = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
Unpermute = Callable[[Tensor, Tensor, Tensor | None], Tensor]
# Applies some of a rank's experts to rows that are sorted by expert, given each of these experts' number of rows.
ApplyExperts = Callable[[Tensor, Tensor], Tensor]

# Nothing hides the first chunk's way out or the last one's way back, so those two get this small a part of the rows.
_END_DIVISOR = 8


class ExpertsOf(Protocol):
    """Returns a function that applies the experts, for each range of this rank's experts."""

    def __call__(self, spans: Sequence[range]) -> list[ApplyExperts]: ...


@dataclass(frozen=True)
class Chunk:
    """One rank's part in one of a layer's exchanges."""

    # The number of rows for each rank, and from each rank.
    sent: list[int]
    received: list[int]
    # The rank's own experts that the received rows are for.
    span: range
    # [senders, experts of the span]: the numbers of those rows.
    counts: Integers


def plan_chunks(loads: Integers, rank: int, overlaps: bool) -> tuple[list[Chunk], Integers]:
    """Cuts a layer's exchange into chunks. Every rank gets equally many.

    `loads` is [senders, receivers, a receiver's experts]. Also returns the numbers of the rows that this rank sends,
    as [chunks, experts].
    """
    ends = loads.cumsum(2)
    totals = ends[:, :, -1:]
    inner = [totals // _END_DIVISOR, totals // 2, totals - totals // _END_DIVISOR] if overlaps else []
    cuts = np.stack([np.zeros_like(totals), *inner, totals])
    # A chunk in which no rank has rows is left out.
    is_kept = np.append(True, np.diff(cuts, axis=0).any((1, 2, 3)))
    cuts = cuts[is_kept] if totals.any() else cuts[:2]

    def rows_in_chunks(pairs: tuple[int | slice, int | slice]) -> Integers:
        first_rows = ends[pairs] - loads[pairs]
        before_cuts = (cuts[:, pairs[0], pairs[1]] - first_rows).clip(0, loads[pairs])
        return np.diff(before_cuts, axis=0)

    outgoing = rows_in_chunks((rank, slice(None)))
    incoming = rows_in_chunks((slice(None), rank))
    chunks = []
    for sent, received in zip(outgoing, incoming, strict=True):
        used = np.flatnonzero(received.any(0))
        # A rank that gets no rows still multiplies, so that its backward pass has the others' collectives.
        span = range(used[0], used[-1] + 1) if len(used) else range(1)
        chunks.append(Chunk(sent.sum(1).tolist(), received.sum(1).tolist(), span, received[:, span.start : span.stop]))
    return chunks, outgoing.reshape(len(chunks), -1)


@dataclass(frozen=True)
class ExpertExchange:
    """The ranks that divide a layer's experts."""

    group: ProcessGroup
    overlaps: bool

    def run(
        self,
        hidden: Tensor,
        choices: Tensor,
        counts: Tensor,
        experts_of: ExpertsOf,
        permute: Permute,
        unpermute: Unpermute,
    ) -> tuple[Tensor, Tensor]:
        """Returns the result for each of the tokens' `choices`, and the places with which `unpermute` sums them."""
        # Ascend sorts whole numbers on its slow AI CPU.
        order = choices.flatten().float().argsort(stable=True) if self.overlaps else None
        chunks, outgoing = plan_chunks(self._gather_loads(counts), self.group.rank(), self.overlaps)
        keys, *tables = _to_device([_sort_keys(outgoing), *(t for c in chunks for t in _tables_of(c))], hidden.device)
        if order is not None:
            choices = torch.empty_like(keys).scatter_(0, order, keys).view(choices.shape)
        rows, places = permute(hidden, choices)
        functions = experts_of([chunk.span for chunk in chunks])
        parts = rows.split([sum(chunk.sent) for chunk in chunks])
        # Autograd goes through these steps in reverse, which overlaps the backward pass in the same way.
        arriving = [
            PendingAllToAll(part, self.group, chunk.sent, chunk.received)
            for part, chunk in zip(parts, chunks, strict=True)
        ]
        del rows, parts
        returning = []
        for chunk, pending, apply, experts, sizes in zip(
            chunks, arriving, functions, tables[::2], tables[1::2], strict=True
        ):
            if len(chunk.span) == 1:
                results = apply(pending.result(), sizes)
            else:
                # The rows arrive sorted by their sender first, and only then by their expert.
                by_expert, arrival_places = permute(pending.result(), experts[:, None])
                results = unpermute(apply(by_expert, sizes), arrival_places, None)
            returning.append(PendingAllToAll(results, self.group, chunk.received, chunk.sent))
        returned = [pending.result() for pending in returning]
        return (torch.cat(returned) if len(returned) > 1 else returned[0]), places

    def _gather_loads(self, counts: Tensor) -> Integers:
        ranks = self.group.size()
        gathered = counts.new_empty(ranks * len(counts))
        dist.all_gather_into_tensor(gathered, counts, group=self.group)
        # The layer's one wait for the device: an uneven all-to-all takes its lengths from the host.
        return gathered.cpu().numpy().astype(np.int64).reshape(ranks, ranks, -1)


def _sort_keys(outgoing: Integers) -> Integers:
    """Returns a key for each row, in the order of the experts, that sorts the rows by chunk and then by expert."""
    keys = np.arange(outgoing.size).reshape(outgoing.shape)
    return keys.T.flatten().repeat(outgoing.T.flatten())


def _tables_of(chunk: Chunk) -> tuple[Integers, Integers]:
    """Returns the expert of each row that a chunk brings, and the number of rows of each expert."""
    experts = np.tile(np.arange(len(chunk.span)), len(chunk.counts))
    return experts.repeat(chunk.counts.flatten()), chunk.counts.sum(0)


def _to_device(tables: list[Integers], device: torch.device) -> tuple[Tensor, ...]:
    """Copies the tables to the device as int32, in one copy that the host does not wait for."""
    joined = torch.from_numpy(np.concatenate(tables).astype(np.int32))
    if device.type != "cpu":
        joined = joined.pin_memory().to(device, non_blocking=True)
    return joined.split([len(table) for table in tables])
