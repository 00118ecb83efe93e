"""A rank's side of a save: copy its share of the state to host memory, then write it while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from raynpu.checkpoint.manifest import ShardFile
from raynpu.checkpoint.shards import write_shard
from raynpu.checkpoint.share import stored_dtype
from raynpu.distributed.tensor_shard import TensorShard
from raynpu.storage import Location


class ShardWriter:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="raynpu-checkpoint")
        self._writing: Future[None] | None = None
        # Kept between saves: faulting fresh memory in costs several times the copy.
        self._copies: dict[str, torch.Tensor] = {}

    def save(self, share: list[TensorShard], target: Location, report: Callable[[ShardFile | OSError], None]) -> None:
        """Returns once the state may change again. `report` is called when the write has ended."""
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
        """A save that is under way when the rank fails is still worth finishing."""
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
