"""A rank's side of a save: copy its share of the state to host memory, then write it while training goes on."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import torch

from raynpu.checkpoint.index import Entry, Index, Run
from raynpu.checkpoint.manifest import ShardFile
from raynpu.checkpoint.shards import DTYPE_NAMES, write_shard
from raynpu.distributed.tensor_shard import TensorShard
from raynpu.storage import Location


def share_of(shards: list[TensorShard], rank: int, ranks: int) -> list[TensorShard]:
    """Returns the slices that this rank writes. Replicated tensors are split evenly among the ranks that hold them."""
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
    """Returns the index of one rank's share."""
    index = {}
    for shard in share:
        runs = [Run(rank, shard.start, shard.start + shard.data.numel())] if shard.data.numel() else []
        index[shard.name] = Entry(shard.shape, DTYPE_NAMES[stored_dtype(shard)], shard.column_blocks, runs)
    return index


def stored_dtype(shard: TensorShard) -> torch.dtype:
    """Returns the dtype that a shard is saved in. Half precision is saved as fp32."""
    return torch.float32 if shard.data.dtype in (torch.float16, torch.bfloat16) else shard.data.dtype


def _split(shards: list[TensorShard], part: int, parts: int) -> list[TensorShard]:
    """Returns one of `parts` equal ranges of the shards' concatenated elements."""
    if parts == 1:
        return shards
    total = sum(shard.data.numel() for shard in shards)
    start = part * total // parts
    stop = (part + 1) * total // parts
    kept = []
    for shard in shards:
        size = shard.data.numel()
        if max(start, 0) < min(stop, size):
            elements = shard.data.reshape(-1)[max(start, 0) : stop]
            kept.append(replace(shard, data=elements, start=shard.start + max(start, 0)))
        elif part == 0 and not size:
            # A tensor without elements is still listed.
            kept.append(shard)
        start = start - size
        stop = stop - size
    return kept


class ShardWriter:
    """Writes a rank's shard files in a background thread, one at a time."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="raynpu-checkpoint")
        self._writing: Future[None] | None = None
        # Kept between saves: faulting fresh memory in costs several times the copy.
        self._copies: dict[str, torch.Tensor] = {}

    def save(self, share: list[TensorShard], target: Location, report: Callable[[ShardFile | OSError], None]) -> None:
        """Copies the share to host memory and starts to write it. The state may change once this returns.

        `report` is called when the write has ended, with the file or the error.
        """
        self.wait()
        sizes = {shard.name: shard.data.numel() for shard in share}
        self._copies = {name: copy for name, copy in self._copies.items() if sizes.get(name) == copy.numel()}
        for shard in share:
            if shard.name not in self._copies:
                self._copies[shard.name] = torch.empty(shard.data.numel(), dtype=stored_dtype(shard))
            self._copies[shard.name].copy_(shard.data.reshape(-1))
        self._writing = self._thread.submit(lambda: report(self._write(target)))

    @property
    def is_writing(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def wait(self) -> None:
        if self._writing:
            self._writing.result()

    def close(self) -> None:
        """Waits for the current write, which is worth finishing even if the rank has failed."""
        self._thread.shutdown()

    def _write(self, target: Location) -> ShardFile | OSError:
        try:
            try:
                return write_shard(target, self._copies)
            except FileNotFoundError:
                # The storage went away in mid-write. The target's guard waits for it.
                return write_shard(target, self._copies)
        except OSError as error:
            return error
