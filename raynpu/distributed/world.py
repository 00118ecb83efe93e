"""The process groups of one attempt: those on the device's backend, and a gloo group for control."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from datetime import timedelta
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist
from torch.distributed import DeviceMesh, ProcessGroup

from raynpu.accelerators.base import Accelerator
from raynpu.config.engine import EngineConfig
from raynpu.distributed.rank_info import RankInfo
from raynpu.distributed.torch_private import sequence_number

T = TypeVar("T")
# An int64 as four digits of 16 bits, of which int32 holds the sum over 32,768 ranks.
_DIGIT_SHIFTS = torch.tensor([0, 16, 32, 48])
_UNUSED_TAG = 0xFFFF


class World:
    """This rank's process groups, and its coordinates along each axis of parallelism."""

    def __init__(
        self, info: RankInfo, accelerator: Accelerator, store: dist.Store, timeout_s: float, engine: EngineConfig
    ) -> None:
        # Newer torch renames some collectives, to names that older torch lacks. Importing torch_npu undoes this filter.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
        self.info = info
        self.accelerator = accelerator
        self.rank = info.rank
        self.size = info.size
        # The axes, outermost first: pipeline, data, context, tensor. Those with more traffic stay within a node.
        self.stages = engine.pipeline_parallel
        self.stage_size = info.size // engine.pipeline_parallel
        self.context_parallel = engine.context_parallel
        self.tensor_parallel = engine.tensor_parallel
        self.dp_size = info.size // engine.workers_per_sample
        self.stage, self.rank_in_stage = divmod(info.rank, self.stage_size)
        self.dp_rank, within = divmod(self.rank_in_stage, self.context_parallel * self.tensor_parallel)
        self.context_rank, self.tensor_rank = divmod(within, self.tensor_parallel)
        # Of the ranks that take the same samples, this one adds their counts and losses to a sum.
        self.is_counted = within == 0 and self.stage == self.stages - 1
        # Whether this rank waits for another stage of its pipeline. Any thread may ask.
        self.awaits_stage: Callable[[], bool] = lambda: False
        # DeepSpeed reads these, and binds device LOCAL_RANK.
        os.environ.update(RANK=str(info.rank), WORLD_SIZE=str(info.size), LOCAL_RANK=str(info.local_rank))
        self._timeout = timeout = timedelta(seconds=timeout_s)
        dist.init_process_group(accelerator.backend, store=store, rank=info.rank, world_size=info.size, timeout=timeout)
        self._group = _joined(dist.group.WORLD)
        self._control = (
            self._group if accelerator.backend == "gloo" else _joined(dist.new_group(backend="gloo", timeout=timeout))
        )

        self._subgroups: list[ProcessGroup] = []
        # What the control group has counted for sends and receives, which differ from rank to rank.
        self._point_to_point = 0

    def mesh(self, **axes: int) -> DeviceMesh:
        """Builds a device mesh with the world's timeout. Axes are given outermost first.

        An outermost axis of size 1 is left out. If the axes span less than the world, as a pipeline stage does, the
        mesh repeats, and this rank gets the one that contains it.
        """
        names = tuple(axes)[next(iter(axes.values())) == 1 :]
        ranks = torch.arange(self.size).view(-1, *(axes[name] for name in names))
        groups = [
            self.group(ranks.movedim(axis, -1).reshape(-1, axes[name]).tolist()) for axis, name in enumerate(names, 1)
        ]
        own = ranks[self.rank // ranks[0].numel()]
        return DeviceMesh.from_group(list(map(_joined, groups)), self.accelerator.kind, own, mesh_dim_names=names)

    def group_along(self, size: int, stride: int = 1) -> ProcessGroup | None:
        """Returns this rank's group of `size` ranks that lie `stride` apart, or None if `size` is 1."""
        if size == 1:
            return None
        return self.group(torch.arange(self.size).view(-1, size, stride).mT.reshape(-1, size).tolist())

    def group(self, members: list[list[int]], is_separate: bool = False) -> ProcessGroup | None:
        """Creates a group for each list of ranks, and returns this rank's, if any. Every rank must call this.

        A group of all ranks is the default group, unless `is_separate` asks for a new one.
        """
        if len(members[0]) == self.size and not is_separate:
            return self._group
        group = dist.new_subgroups_by_enumeration(members, self._timeout)[0]
        if not isinstance(group, ProcessGroup):
            return None
        # Sends and receives differ from rank to rank, so counting them would not show who is behind.
        if not is_separate:
            self._subgroups.append(group)
        return group

    def second_group(self) -> ProcessGroup:
        """Creates another group of all ranks, for collectives whose order among the others may differ by rank."""
        self._subgroups.append(_joined(dist.new_group(timeout=self._timeout)))
        return self._subgroups[-1]

    def close(self, wait: bool) -> None:
        """Destroys the process groups, after a barrier if `wait` is set.

        Without `wait`, as after a failure, groups of several ranks stay open: closing could wait for a dead peer.
        """
        if wait:
            dist.all_reduce(torch.zeros(1), group=self._control)
        if wait or self.size == 1:
            dist.destroy_process_group()

    def disconnect(self) -> None:
        """Closes the connections of this rank's gloo groups, so that any rank that waits for it gets an error."""
        for group in {self._group, self._control, *self._subgroups}:
            # gloo cannot be aborted, but it closes all of a group's connections when a wait times out.
            with suppress(RuntimeError, ValueError):
                if dist.get_backend(group) == "gloo" and group.size() > 1:
                    peer = (group.rank() + 1) % group.size()
                    group.recv([torch.zeros(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def collectives_started(self) -> int:
        """Returns how many collectives this rank has started. In a hang, the others wait for the rank with fewest."""
        groups = {self._group, self._control, *self._subgroups}
        return sum(map(sequence_number, groups)) - self._point_to_point

    def start_sum(self, values: torch.Tensor) -> PendingSum:
        """Starts an all-reduce on the device, without waiting for it."""
        return PendingSum(values, self)

    def sum_on_host(self, values: torch.Tensor) -> torch.Tensor:
        """All-reduces over gloo, in float64 or int64, which the device's backend may lack."""
        total = values.to("cpu", torch.float64 if values.is_floating_point() else torch.int64, copy=True)
        dist.all_reduce(total, group=self._control)
        return total

    def any_rank(self, condition: bool) -> bool:
        """Returns whether the condition holds on any rank."""
        return bool(self.sum_on_host(torch.tensor(int(condition))))

    def share(self, value: T, source: int) -> T:
        """Returns the value of the rank `source`. It may be of a class from the user's notebook."""
        pickled = [cloudpickle.dumps(value) if self.rank == source else b""]
        dist.broadcast_object_list(pickled, source, group=self._control)
        if self.rank == source:
            return value
        # torch_npu prints a warning about old files for any tensor that is unpickled.
        with redirect_stdout(None):
            return cloudpickle.loads(pickled[0])

    def broadcast(self, values: torch.Tensor, source: int) -> None:
        """Overwrites a tensor, on the device or on the host, with that of the rank `source`."""
        if self.size == 1:
            return
        contiguous = values.contiguous()
        dist.broadcast(contiguous, source, group=self._control if values.device.type == "cpu" else self._group)
        if contiguous is not values:
            values.copy_(contiguous)

    def gather(self, value: T) -> list[T]:
        """All-gathers a picklable value, in rank order."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._control)
        return values

    def reduce(self, value: T, combine: Callable[[T, T], T]) -> T | None:
        """Combines all ranks' values in rank order. Rank 0 returns the result, and the others None.

        The reduction is a tree, so that no rank receives more than a few values.
        """
        before = self.collectives_started()
        combined = self._reduce_in_a_tree(value, combine)
        self._point_to_point += self.collectives_started() - before
        return combined

    def _reduce_in_a_tree(self, value: T, combine: Callable[[T, T], T]) -> T | None:
        distance = 1
        while distance < self.size:
            if self.rank % (2 * distance):
                dist.send_object_list([value], self.rank - distance, group=self._control)
                return None
            if self.rank + distance < self.size:
                received: list[Any] = [None]
                dist.recv_object_list(received, self.rank + distance, group=self._control)
                value = combine(value, received[0])
            distance *= 2
        return value

    @contextmanager
    def subgroup(self, members: list[list[int]]) -> Iterator[ProcessGroup]:
        """Yields this rank's group among `members`, on the device's backend, and destroys it afterwards."""
        group = dist.new_subgroups_by_enumeration(members, self._timeout)[0]
        yield _joined(group)
        dist.destroy_process_group(group)


def _joined(group: object) -> ProcessGroup:
    """Returns a group that this rank is known to be in. For a rank outside it, torch gives None or a number."""
    assert isinstance(group, ProcessGroup)
    return group


class PendingSum:
    """An asynchronous all-reduce of an fp32 or int32 tensor, or of an int64 tensor that is on the host."""

    def __init__(self, values: torch.Tensor, world: World) -> None:
        self._accelerator = world.accelerator
        self._is_in_digits = values.dtype == torch.int64
        if self._is_in_digits:
            # Not every HCCL is known to add int64, and a large batch has more pixels than int32 can count.
            values = ((values[:, None] >> _DIGIT_SHIFTS) & 0xFFFF).flatten().int()
        self._values = values if values.device == world.accelerator.device else world.accelerator.to_device(values)
        self._work = dist.all_reduce(self._values, async_op=True) if world.size > 1 else None
        self._arrival: Any = None

    def fetch(self) -> None:
        """Queues the copy to the host, so that the step's one synchronisation covers it too."""
        if self._work is not None:
            self._work.wait()
        host = self._accelerator.host_buffer(self._values.numel(), self._values.dtype)
        self._values = host.copy_(self._values, non_blocking=True)
        self._arrival = self._accelerator.mark()

    def result(self) -> list[Any]:
        """Waits for the sums, and returns them as Python numbers."""
        if self._arrival is None:
            self.fetch()
        self._arrival.synchronize()
        totals = (self._values.view(-1, 4).long() << _DIGIT_SHIFTS).sum(1) if self._is_in_digits else self._values
        return totals.tolist()
