"""The part of the state that one rank saves. Every element is in exactly one rank's share."""

from collections import defaultdict
from dataclasses import replace

import torch

from raynpu.checkpoint.index import Entry, Index, Run
from raynpu.checkpoint.shards import DTYPE_NAMES
from raynpu.distributed.tensor_shard import TensorShard


def share_of(shards: list[TensorShard], rank: int, ranks: int) -> list[TensorShard]:
    """Replicated tensors are concatenated and split evenly among their replicas, so that all of them write."""
    by_replica: defaultdict[tuple[int, int], list[TensorShard]] = defaultdict(list)
    for shard in shards:
        if shard.spread == "replicated":
            by_replica[rank, ranks].append(shard)
        elif shard.spread in ("sharded", "spare"):
            by_replica[shard.copy].append(shard)
        elif shard.spread == "own" and rank == 0:
            by_replica[0, 1].append(shard)
    return [part for (copy, copies), group in by_replica.items() for part in _split(group, copy, copies)]


def index_of(share: list[TensorShard], rank: int) -> Index:
    index = {}
    for shard in share:
        runs = [Run(rank, shard.start, shard.start + shard.data.numel())] if shard.data.numel() else []
        index[shard.name] = Entry(shard.shape, DTYPE_NAMES[stored_dtype(shard)], shard.column_blocks, runs)
    return index


def stored_dtype(shard: TensorShard) -> torch.dtype:
    return torch.float32 if shard.data.dtype in (torch.float16, torch.bfloat16) else shard.data.dtype


def _split(shards: list[TensorShard], part: int, parts: int) -> list[TensorShard]:
    if parts == 1:
        return shards
    total = sum(shard.data.numel() for shard in shards)
    start, stop, kept = part * total // parts, (part + 1) * total // parts, []
    for shard in shards:
        size = shard.data.numel()
        if max(start, 0) < min(stop, size):
            elements = shard.data.reshape(-1)[max(start, 0) : stop]
            kept.append(replace(shard, data=elements, start=shard.start + max(start, 0)))
        elif part == 0 and not size:
            # A tensor without elements is still listed.
            kept.append(shard)
        start, stop = start - size, stop - size
    return kept
