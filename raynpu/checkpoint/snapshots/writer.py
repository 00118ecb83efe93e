"""A rank's side of a snapshot: its share of the state goes to its node's shared memory, and to one other node's."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import torch

from raynpu.checkpoint.shards import checksum_of, shard_blocks
from raynpu.checkpoint.snapshots.segments import SHARED_MEMORY, Segment, SegmentFolder, SnapshotPlan
from raynpu.checkpoint.snapshots.transfer import AskNode, send_copy
from raynpu.checkpoint.writer import stored_dtype
from raynpu.distributed.tensor_shard import TensorShard
from raynpu.distributed.world import World

SHARE_OF_TIME = 0.01
# More frequent snapshots would save next to nothing, and each one is a message to the driver.
_LEAST_INTERVAL_S = 0.5
# Bytes a second, assumed until the first snapshot has been timed.
_HOST_RATE = 1e9
_DEVICE_RATE = 1e10
_NODE_NETWORK_RATE = 3e9
# From then on a snapshot reuses an earlier one's pages.
_SNAPSHOTS_IN_NEW_MEMORY = 2
# The newest, the one being written, and after a restart the one that the run resumed from.
_SEGMENTS_HELD = 3
_RETRY_PARTNER_S = 60


class SnapshotWriter:
    """Writes this rank's snapshots.

    A snapshot is taken only after a step in which no rank asks to skip it. By then the previous snapshot is complete on
    all nodes.
    """

    def __init__(
        self,
        plan: SnapshotPlan,
        every: int | None,
        tag: str,
        world: World,
        ask: AskNode | None,
        warn: Callable[[str], None],
        allow_slow_work: Callable[[], None],
    ) -> None:
        """`every` is the interval in steps. Without it, the interval is chosen to cost `SHARE_OF_TIME`.

        `allow_slow_work` is called before work that may take far longer than a step, so that it is not taken for a
        hang.
        """
        node = world.info.node
        self._allow_slow_work = allow_slow_work
        # The bytes of each tensor in the last snapshot, and how many in a row have had those.
        self._sizes: dict[str, int] = {}
        self._taken_at_these_sizes = 0
        self._every = every
        self._tag = tag
        self._world = world
        self._warn = warn
        self._folder = SegmentFolder(plan.folders[node])
        partner = plan.partners.get(node)
        self._send_copy = partial(send_copy, ask, plan.folders[partner]) if ask and partner else None
        self._gets_copies = node in plan.partners.values()
        self._on_host = world.accelerator.kind == "cpu"
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="raynpu-snapshot")
        self._finishing: Future[None] | None = None
        self._pinned: dict[str, torch.Tensor] = {}
        self._is_off = False
        self._due_at = self._partner_due_at = 0.0

    def begin(self, share: list[TensorShard]) -> None:
        """Schedules the first snapshot from an estimate of its cost, or switches snapshots off if memory is short."""
        self._sizes = _bytes_of_each(share)
        size = sum(self._sizes.values())
        sending_s = size * self._world.info.local_size / _NODE_NETWORK_RATE if self._send_copy else 0
        self._schedule(size / (_HOST_RATE if self._on_host else _DEVICE_RATE) + sending_s)
        try:
            self._check_room()
        except OSError as error:
            self._switch_off(str(error))

    def must_skip(self, step: int) -> bool:
        """Returns whether no snapshot may follow this step: none is due, the last is unfinished, or they are off."""
        if self._every is None:
            is_busy = self._finishing is not None and not self._finishing.done()
            return self._is_off or is_busy or time.monotonic() < self._due_at
        if step % self._every:
            return True
        self._wait()
        return self._is_off

    def take(self, step: int, share_of_state: Callable[[], list[TensorShard]]) -> None:
        """Copies the state to host memory, and finishes in the background. The state may change once this returns."""
        self._wait()
        if not self._taken_at_these_sizes:
            # The ranks put their index together first.
            self._allow_slow_work()
        started = time.monotonic()
        share = share_of_state()
        if self._is_off:
            return
        tensors = {shard.name: shard.data.reshape(-1) for shard in share}
        try:
            self._track_sizes(share)
            if self._on_host:
                self._write({shard.name: tensors[shard.name].to(stored_dtype(shard)) for shard in share})
            else:
                started += self._allocate(share)
                for name, tensor in tensors.items():
                    self._pinned[name].copy_(tensor, non_blocking=True)
                self._world.accelerator.synchronize()
        except OSError as error:
            self._switch_off(str(error))
            return
        self._finishing = self._thread.submit(self._finish, step, time.monotonic() - started)

    def close(self) -> None:
        """Waits for the current snapshot, which is worth finishing even if a peer has failed."""
        self._thread.shutdown()

    def _check_room(self) -> None:
        """Raises OSError unless the node has the memory for the snapshots of all its ranks."""
        in_segments = sum(self._sizes.values()) * _SEGMENTS_HELD * (2 if self._gets_copies else 1)
        # A device's state passes through pinned memory, whose allocator rounds each block up to a power of two.
        pinned = 0 if self._on_host else sum(1 << (size - 1).bit_length() for size in self._sizes.values() if size)
        needed = (in_segments + pinned) * self._world.info.local_size
        room = self._folder.room()
        if needed > room:
            sizes = f"they need {needed / 2**20:,.0f} MB in {SHARED_MEMORY}, and it can spare {room / 2**20:,.0f} MB"
            raise OSError(f"memory is short: {sizes}")

    def _track_sizes(self, share: list[TensorShard]) -> None:
        """Prepares for a snapshot that takes new memory: one of the first, or one after the state has changed."""
        sizes = _bytes_of_each(share)
        if sizes != self._sizes:
            has_grown = sum(sizes.values()) > sum(self._sizes.values())
            self._sizes = sizes
            self._taken_at_these_sizes = 0
            if has_grown:
                self._check_room()
        if self._taken_at_these_sizes < _SNAPSHOTS_IN_NEW_MEMORY:
            self._allow_slow_work()
        self._taken_at_these_sizes += 1

    def _allocate(self, share: list[TensorShard]) -> float:
        """Allocates the missing pinned buffers. Returns the seconds taken, which later snapshots do not pay."""
        started = time.monotonic()
        sizes = {shard.name: shard.data.numel() for shard in share}
        self._pinned = {name: buffer for name, buffer in self._pinned.items() if sizes.get(name) == buffer.numel()}
        for shard in share:
            if shard.name not in self._pinned:
                try:
                    buffer = self._world.accelerator.host_buffer(shard.data.numel(), stored_dtype(shard))
                except RuntimeError as error:
                    raise OSError(f"pinned memory is short: {error}") from None
                self._pinned[shard.name] = buffer
        return time.monotonic() - started

    def _write(self, tensors: dict[str, torch.Tensor]) -> None:
        with self._folder.draft(self._tag, self._world.rank) as file:
            file.writelines(shard_blocks(tensors))

    def _finish(self, step: int, held_s: float) -> None:
        """Publishes the segment, copies it to the partner node, and schedules the next snapshot."""
        started = time.thread_time()
        cost_s = held_s
        try:
            # Someone may empty shared memory, which costs only this snapshot.
            with suppress(FileNotFoundError):
                if not self._on_host:
                    self._write(self._pinned)
                with self._folder.open_draft(self._tag, self._world.rank) as file:
                    checksum = checksum_of(file)
                    segment = Segment(self._tag, self._world.rank, step, file.tell(), checksum)
                self._folder.publish(segment)
                # Training on a CPU loses this thread's time too.
                cost_s += time.thread_time() - started if self._on_host else 0
                # The copy may share its links with the gradients and the data.
                cost_s += self._copy_to_partner(segment)
        except OSError as error:
            self._switch_off(str(error))
        self._schedule(cost_s)

    def _copy_to_partner(self, segment: Segment) -> float:
        """Sends the segment to the partner node, and returns the seconds for which it used the network."""
        started = time.monotonic()
        if self._send_copy is None or started < self._partner_due_at:
            return 0
        with self._folder.open(segment) as file:
            try:
                self._send_copy(segment, file)
            except OSError as error:
                self._partner_due_at = time.monotonic() + _RETRY_PARTNER_S
                self._warn(f"The snapshots of node {self._world.info.node} have no second copy ({error}).")
                return 0
        return time.monotonic() - started

    def _schedule(self, cost_s: float) -> None:
        self._due_at = time.monotonic() + max(cost_s / SHARE_OF_TIME, _LEAST_INTERVAL_S)

    def _wait(self) -> None:
        if self._finishing:
            if not self._finishing.done():
                self._allow_slow_work()
            self._finishing.result()

    def _switch_off(self, reason: str) -> None:
        self._is_off = True
        self._pinned = {}
        self._folder.drop(self._tag, self._world.rank)
        self._warn(
            f"The run goes without snapshots, since on node {self._world.info.node} {reason}. "
            "A failure then costs the steps since the last checkpoint."
        )


def _bytes_of_each(share: list[TensorShard]) -> dict[str, int]:
    return {shard.name: shard.data.numel() * stored_dtype(shard).itemsize for shard in share}
