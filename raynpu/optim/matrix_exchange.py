"""Moves each sharded matrix to one owner rank by all-to-all, and the owner's result back to the shards."""

import hashlib
import heapq
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from raynpu.distributed.tensor_shard import TensorShard
from raynpu.distributed.world import World
from raynpu.errors import RunFailed

# The most elements that an owner receives in one exchange, unless a single matrix has more.
MAX_EXCHANGE_ELEMENTS = 1 << 25


class Piece(NamedTuple):
    """The elements of a matrix that one rank holds."""

    name: str
    rank: int
    start: int
    size: int


class MatrixPlacement(NamedTuple):
    """How a matrix is sharded over the ranks of a group."""

    shape: tuple[int, ...]
    # Summed over the ranks. Where tensor parallelism replicates the matrix, this is a multiple of its size.
    elements: int
    # The rank that has the whole matrix, if no other rank has any of it.
    only_rank: int | None


@dataclass(frozen=True)
class Exchange:
    """This rank's part in one all-to-all that takes some matrices to their owners, and in the one that returns them."""

    # None where every matrix is with its owner already.
    group: ProcessGroup | None
    # The names of this rank's shards in the order in which they travel, and their elements for each owner.
    sent: list[str]
    sent_sizes: list[int]
    # The matrices that this rank owns, their pieces in the order of arrival, and the elements from each rank.
    owned: dict[str, TensorShard]
    pieces: list[Piece]
    received_sizes: list[int]

    def gather(self, shards: Tensor) -> dict[str, Tensor]:
        """Sends this rank's concatenated shards to their owners, and returns the full matrices that it owns."""
        received = _all_to_all(shards, self.sent_sizes, self.received_sizes, self.group)
        parts: dict[str, dict[int, Tensor]] = {name: {} for name in self.owned}
        for piece, values in zip(self.pieces, received.split([piece.size for piece in self.pieces]), strict=True):
            parts[piece.name].setdefault(piece.start, values)
        wholes = {}
        for name, shard in self.owned.items():
            blocks = torch.cat([parts[name][start] for start in sorted(parts[name])])
            wholes[name] = blocks.view(shard.column_blocks, shard.shape[0], -1).transpose(0, 1).flatten(1)
        return wholes

    def scatter(self, wholes: dict[str, Tensor], empty: Tensor) -> Tensor:
        """Reverses `gather`, and returns this rank's concatenated shards. A rank that owns nothing sends `empty`."""
        blocks = {
            name: whole.unflatten(1, (self.owned[name].column_blocks, -1)).transpose(0, 1).flatten()
            for name, whole in wholes.items()
        }
        parts = [blocks[piece.name].narrow(0, piece.start, piece.size) for piece in self.pieces]
        return _all_to_all(torch.cat(parts) if parts else empty, self.received_sizes, self.sent_sizes, self.group)


def sharing_group(world: World, shards: dict[str, TensorShard]) -> ProcessGroup | None:
    """Returns the smallest group of neighbouring ranks that together hold this rank's matrices in full.

    Returns None if each rank holds its matrices in full. All ranks must call this.
    """
    # The matrices' names identify a pipeline stage. The copy index of the least replicated matrix identifies a replica.
    stage = hashlib.sha256("\n".join(sorted(shards)).encode()).digest()
    replica = min(((shard.copy[1], shard.copy[0]) for shard in shards.values()), default=None)
    members = defaultdict(list)
    for rank, key in enumerate(world.gather((stage, replica) if shards else None)):
        if key is not None:
            members[key].append(rank)
    span = next(
        span
        for span in range(1, world.size + 1)
        if world.size % span == 0 and all(ranks[0] // span == ranks[-1] // span for ranks in members.values())
    )
    return world.mesh(replicate=world.size // span, share=span).get_group("share") if span > 1 else None


def plan_exchanges(
    batches: list[dict[str, TensorShard]], group: ProcessGroup | None, device: torch.device
) -> list[list[Exchange]]:
    """Plans the exchanges for each batch of matrices.

    All ranks of `group` call this with the same names in the same order. Only an owner learns where the pieces of a
    matrix are, so no rank hears of every piece.
    """
    shards = {name: shard for batch in batches for name, shard in batch.items()}
    if not shards:
        return []
    rank, ranks = (group.rank(), group.size()) if group else (0, 1)
    holdings = _holdings(shards, rank, group, device)
    schedules = [schedule({name: holdings[name] for name in batch}, ranks) for batch in batches]
    owners = {name: owner for turns in schedules for turn in turns for name, owner in turn.items()}
    pieces = _tell_owners(shards, owners, rank, ranks, group, device)

    def exchange(turn: dict[str, int]) -> Exchange:
        sent = sorted((name for name in turn if shards[name].data.numel()), key=turn.__getitem__)
        owned = {name: shards[name] for name in turn if turn[name] == rank}
        arriving = sorted((piece for name in owned for piece in pieces[name]), key=lambda piece: piece.rank)
        sent_sizes = [0] * ranks
        received_sizes = [0] * ranks
        for name in sent:
            sent_sizes[turn[name]] += shards[name].data.numel()
        for piece in arriving:
            received_sizes[piece.rank] += piece.size
        moves = any(holdings[name].only_rank is None for name in turn)
        return Exchange(group if moves else None, sent, sent_sizes, owned, arriving, received_sizes)

    return [[exchange(turn) for turn in turns] for turns in schedules]


def schedule(holdings: dict[str, MatrixPlacement], ranks: int) -> list[dict[str, int]]:
    """Assigns each matrix to an owner and an exchange. Returns, for each exchange, the owners by matrix name."""
    # With the costliest first, the owners work on matrices of one size at the same time.
    names = sorted(holdings, key=lambda name: -_cost(holdings[name].shape))
    owners = _assign_owners({name: holdings[name] for name in names}, ranks)
    turns: list[dict[str, int]] = [{}]
    turn = [0] * ranks
    received = [0] * ranks
    for name in names:
        owner = owners[name]
        elements = holdings[name].elements
        if received[owner] and received[owner] + elements > MAX_EXCHANGE_ELEMENTS:
            turn[owner] = turn[owner] + 1
            received[owner] = 0
        if turn[owner] == len(turns):
            turns.append({})
        turns[turn[owner]][name] = owner
        received[owner] += elements
    return turns


def _assign_owners(holdings: dict[str, MatrixPlacement], ranks: int) -> dict[str, int]:
    """Assigns owners. A matrix that is whole on one rank stays there, and any other goes to the least loaded rank."""
    owners = {}
    work = [0] * ranks
    for name, holding in holdings.items():
        if holding.only_rank is not None:
            owners[name] = holding.only_rank
            work[holding.only_rank] += _cost(holding.shape)
    queue = sorted(zip(work, range(ranks), strict=True))
    for name, holding in holdings.items():
        if holding.only_rank is None:
            least, owners[name] = queue[0]
            heapq.heapreplace(queue, (least + _cost(holding.shape), owners[name]))
    return owners


def _cost(shape: tuple[int, ...]) -> int:
    """Returns the number of multiplications in one Newton-Schulz iteration."""
    shorter, longer = sorted((shape[0], math.prod(shape[1:])))
    return shorter**2 * (2 * longer + shorter)


def _holdings(
    shards: dict[str, TensorShard], rank: int, group: ProcessGroup | None, device: torch.device
) -> dict[str, MatrixPlacement]:
    """Finds out with one all-reduce how each matrix is sharded."""
    sizes = [shard.data.numel() for shard in shards.values()]
    sums = torch.tensor([(size, bool(size), rank * bool(size)) for size in sizes], dtype=torch.int64, device=device)
    if group:
        dist.all_reduce(sums, group=group)
    return {
        name: MatrixPlacement(shard.shape, elements, sum_of_ranks if holders == 1 else None)
        for (name, shard), (elements, holders, sum_of_ranks) in zip(shards.items(), sums.tolist(), strict=True)
    }


def _tell_owners(
    shards: dict[str, TensorShard],
    owners: dict[str, int],
    rank: int,
    ranks: int,
    group: ProcessGroup | None,
    device: torch.device,
) -> dict[str, list[Piece]]:
    """Tells each owner where this rank's shards lie, and returns the pieces of each matrix that this rank owns."""
    names = sorted(shards, key=owners.__getitem__)
    owned = [name for name in names if owners[name] == rank]
    sizes = [0] * ranks
    for name in names:
        sizes[owners[name]] += 2
    places = torch.tensor([(shards[name].start, shards[name].data.numel()) for name in names], device=device)
    told = _all_to_all(places.flatten(), sizes, [sizes[rank]] * ranks, group).cpu().view(ranks, len(owned), 2)
    pieces = {
        name: [Piece(name, holder, start, size) for holder, (start, size) in enumerate(of_ranks) if size]
        for name, of_ranks in zip(owned, told.transpose(0, 1).tolist(), strict=True)
    }
    for name in owned:
        spans = sorted({(piece.start, piece.start + piece.size) for piece in pieces[name]})
        if [*(start for start, _ in spans), math.prod(shards[name].shape)] != [0, *(stop for _, stop in spans)]:
            raise RunFailed(f"Muon needs {name} whole, and its shards do not make it up. Set optimizer.name=adamw.")
    return pieces


def _all_to_all(values: Tensor, sent_sizes: list[int], received_sizes: list[int], group: ProcessGroup | None) -> Tensor:
    if group is None:
        return values
    received = values.new_empty(sum(received_sizes))
    dist.all_to_all_single(received, values, received_sizes, sent_sizes, group=group)
    return received
