"""A rank's side of a save: copy its share of the state to host memory, then write it while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from raynpu.checkpoint.shards import DTYPE_NAMES, write_shard
from raynpu.distributed.pieces import Piece
from raynpu.distributed.world import World
from raynpu.storage import Location


class ShardWriter:
    def __init__(self, world: World) -> None:
        self._world = world
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="raynpu-checkpoint")
        self._writing: Future[None] | None = None
        # Kept between saves: faulting fresh memory in costs several times the copy.
        self._snapshot: dict[str, torch.Tensor] = {}

    def save(self, pieces: list[Piece], target: Location, report: Callable[..., None]) -> None:
        """Returns once the state may change again. `report` then gets the shard's index, or its `error`."""
        self.wait()
        share = share_of(pieces, self._world.rank, self._world.size)
        for piece in share:
            if piece.name not in self._snapshot:
                self._snapshot[piece.name] = torch.empty(piece.data.numel(), dtype=_stored_dtype(piece))
            self._snapshot[piece.name].copy_(piece.data.reshape(-1))
        index = {
            piece.name: [
                piece.shape,
                DTYPE_NAMES[_stored_dtype(piece)],
                piece.start,
                piece.data.numel(),
                piece.column_blocks,
            ]
            for piece in share
        }
        self._writing = self._thread.submit(self._write, target, index, report)

    def wait(self) -> None:
        if self._writing:
            self._writing.result()

    def close(self) -> None:
        """A save that is under way when the rank fails is still worth finishing."""
        self._thread.shutdown()

    def _write(self, target: Location, index: dict[str, Any], report: Callable[..., None]) -> None:
        # The widest types go first, so that every tensor in the file is aligned.
        tensors = dict(sorted(self._snapshot.items(), key=lambda item: -item[1].itemsize))
        write = partial(write_shard, target, {name: tensor for name, tensor in tensors.items() if tensor.numel()})
        try:
            try:
                file = write()
            except FileNotFoundError:
                # The storage went away in mid-write. The target's guard waits for it.
                file = write()
        except OSError as error:
            report(error=str(error))
        else:
            report(file=file.model_dump(), index=index)


def share_of(pieces: list[Piece], rank: int, ranks: int) -> list[Piece]:
    """What this rank writes. The replicated tensors, laid end to end, are cut into equal parts."""
    share = [piece for piece in pieces if piece.spread == "sharded" or (piece.spread == "own" and rank == 0)]
    replicated = [piece for piece in pieces if piece.spread == "replicated"]
    total = sum(piece.data.numel() for piece in replicated)
    start, stop = rank * total // ranks, (rank + 1) * total // ranks
    for piece in replicated:
        part = piece.data.reshape(-1)[max(start, 0) : max(stop, 0)]
        if part.numel() or (rank == 0 and not piece.data.numel()):
            share.append(replace(piece, data=part, start=max(start, 0)))
        start, stop = start - piece.data.numel(), stop - piece.data.numel()
    return share


def _stored_dtype(piece: Piece) -> torch.dtype:
    return torch.float32 if piece.data.dtype in (torch.float16, torch.bfloat16) else piece.data.dtype
