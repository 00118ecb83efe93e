"""Reads the state that every rank holds from storage once, instead of once for each rank."""

import heapq
from collections.abc import Callable

from raynpu.distributed.tensor_shard import TensorShard
from raynpu.distributed.world import World


def read_once(shards: list[TensorShard], world: World, read: Callable[[list[TensorShard]], None]) -> None:
    """Fills the shards from storage. Every rank must call this.

    `read` fills the shards that it is given. A tensor that all ranks hold is read by one rank, and broadcast.
    """
    common = [shard for shard in shards if _can_broadcast(shard)]
    readers = _assign_readers(common, world.size)
    read([shard for shard in shards if readers.get(shard.name, world.rank) == world.rank])
    for shard in common:
        world.broadcast(shard.data, readers[shard.name])


def _can_broadcast(shard: TensorShard) -> bool:
    # Counters and flags are small, and a device's backend may lack their types.
    is_of_usual_type = shard.data.is_floating_point() and shard.data.itemsize in (2, 4)
    return shard.spread in ("replicated", "own") and is_of_usual_type and shard.data.numel() > 0


def _assign_readers(shards: list[TensorShard], ranks: int) -> dict[str, int]:
    """Assigns each shard to a rank, so that all ranks read about the same number of elements."""
    loads = [(0, rank) for rank in range(ranks)]
    readers = {}
    for shard in sorted(shards, key=lambda shard: -shard.data.numel()):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + shard.data.numel(), rank))
        readers[shard.name] = rank
    return readers
