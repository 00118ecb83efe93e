"""The part of the state that one rank saves. Every element is in exactly one rank's share."""

from collections import defaultdict
from dataclasses import replace

import torch

from raynpu.checkpoint.index import Entry, Index, Run
from raynpu.checkpoint.shards import DTYPE_NAMES
from raynpu.distributed.tensor_shard import TensorShard


def share_of(pieces: list[TensorShard], rank: int, ranks: int) -> list[TensorShard]:
    """What several ranks hold alike is laid end to end and cut into equal parts, so that all of them write."""
    alike: defaultdict[tuple[int, int], list[TensorShard]] = defaultdict(list)
    for piece in pieces:
        if piece.spread == "replicated":
            alike[rank, ranks].append(piece)
        elif piece.spread != "own":
            alike[piece.copy].append(piece)
        elif rank == 0:
            alike[0, 1].append(piece)
    return [part for (copy, copies), group in alike.items() for part in _cut(group, copy, copies)]


def index_of(share: list[TensorShard], rank: int) -> Index:
    index = {}
    for piece in share:
        runs = [Run(rank, piece.start, piece.start + piece.data.numel())] if piece.data.numel() else []
        index[piece.name] = Entry(piece.shape, DTYPE_NAMES[stored_dtype(piece)], piece.column_blocks, runs)
    return index


def stored_dtype(piece: TensorShard) -> torch.dtype:
    return torch.float32 if piece.data.dtype in (torch.float16, torch.bfloat16) else piece.data.dtype


def _cut(pieces: list[TensorShard], part: int, parts: int) -> list[TensorShard]:
    if parts == 1:
        return pieces
    total = sum(piece.data.numel() for piece in pieces)
    start, stop, kept = part * total // parts, (part + 1) * total // parts, []
    for piece in pieces:
        size = piece.data.numel()
        if max(start, 0) < min(stop, size):
            elements = piece.data.reshape(-1)[max(start, 0) : stop]
            kept.append(replace(piece, data=elements, start=piece.start + max(start, 0)))
        elif part == 0 and not size:
            # A tensor without elements is still listed.
            kept.append(piece)
        start, stop = start - size, stop - size
    return kept
