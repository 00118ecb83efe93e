"""The process groups of one attempt: the device's own, and a gloo group for control."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from raynpu.accelerators.base import Accelerator
from raynpu.config.engine import EngineConfig
from raynpu.distributed.rank_info import RankInfo

T = TypeVar("T")
# An int64 as four digits of 16 bits, of which int32 holds the sum over 32,768 ranks.
_DIGIT_SHIFTS = torch.tensor([0, 16, 32, 48])


class World:
    def __init__(
        self, info: RankInfo, accelerator: Accelerator, store: dist.Store, timeout_s: float, engine: EngineConfig
    ) -> None:
        # Newer torch renames some collectives, to names that older torch lacks. Importing torch_npu undoes this filter.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
        self.info = info
        self.accelerator = accelerator
        self.rank = info.rank
        self.size = info.size
        # From the outside in: stage, samples, context, tensor. Axes that talk more are further in, and so in a node.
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
        self._group: Any = dist.group.WORLD
        self._control: Any = (
            self._group if accelerator.backend == "gloo" else dist.new_group(backend="gloo", timeout=timeout)
        )

        self._subgroups: list[Any] = []
        # What the control group has counted for sends and receives, which differ from rank to rank.
        self._point_to_point = 0

    def mesh(self, **axes: int) -> Any:
        """A device mesh, outermost axis first, with the world's timeout. An outermost axis of 1 is left out.

        Axes that span less than the world, such as a stage, repeat through it, and this rank gets its own mesh.
        """
        from torch.distributed.device_mesh import DeviceMesh

        names = tuple(axes)[next(iter(axes.values())) == 1 :]
        ranks = torch.arange(self.size).view(-1, *(axes[name] for name in names))
        groups = [
            self.group(ranks.movedim(axis, -1).reshape(-1, axes[name]).tolist()) for axis, name in enumerate(names, 1)
        ]
        own = ranks[self.rank // ranks[0].numel()]
        return DeviceMesh.from_group(groups, self.accelerator.kind, own, mesh_dim_names=names)

    def group_along(self, size: int, stride: int = 1) -> Any:
        """This rank's group of `size` ranks that lie `stride` apart, or None for a group of one."""
        if size == 1:
            return None
        return self.group(torch.arange(self.size).view(-1, size, stride).mT.reshape(-1, size).tolist())

    def group(self, members: list[list[int]], is_separate: bool = False) -> Any:
        """This rank's group among `members`, if any. Every rank must call this. Only `is_separate` copies the world."""
        if len(members[0]) == self.size and not is_separate:
            return self._group
        group = dist.new_subgroups_by_enumeration(members, self._timeout)[0]
        # Sends and receives differ from rank to rank, so counting them would not show who is behind.
        if not is_separate:
            self._subgroups.append(group)
        return group

    def second_group(self) -> Any:
        """All ranks again, for collectives whose order relative to the others may differ between the ranks."""
        self._subgroups.append(dist.new_group(timeout=self._timeout))
        return self._subgroups[-1]

    def close(self, wait: bool) -> None:
        """After a failure the groups of several ranks are left open: closing them could wait for a dead peer."""
        if wait:
            dist.all_reduce(torch.zeros(1), group=self._control)
        if wait or self.size == 1:
            dist.destroy_process_group()

    def collectives_started(self) -> int:
        """Among ranks that wait for each other, the one with the fewest is the one that they wait for."""
        total = -self._point_to_point
        for group in {self._group, self._control, *self._subgroups}:
            try:
                total += group._get_sequence_number_for_group()
            except RuntimeError:  # A backend need not count.
                continue
        return total

    def start_sum(self, values: torch.Tensor) -> PendingSum:
        return PendingSum(values, self)

    def sum_on_host(self, values: torch.Tensor) -> torch.Tensor:
        """In float64 or int64, which the device's backend may lack."""
        total = values.to("cpu", torch.float64 if values.is_floating_point() else torch.int64, copy=True)
        dist.all_reduce(total, group=self._control)
        return total

    def broadcast(self, values: torch.Tensor, source: int) -> None:
        """Overwrites a tensor, on the device or on the host, with that of the rank `source`."""
        if self.size == 1:
            return
        contiguous = values.contiguous()
        dist.broadcast(contiguous, source, group=self._control if values.device.type == "cpu" else self._group)
        if contiguous is not values:
            values.copy_(contiguous)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._control)
        return values

    def reduce(self, value: T, combine: Callable[[T, T], T]) -> T | None:
        """All ranks' values combined in rank order, on rank 0. In a tree, so that no rank receives more than a few."""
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
    def subgroup(self, members: list[list[int]]) -> Iterator[Any]:
        """This rank's group among `members`, on the device's backend."""
        group = dist.new_subgroups_by_enumeration(members, self._timeout)[0]
        yield group
        dist.destroy_process_group(group)


class PendingSum:
    """A sum over the ranks that the host need not wait for: of fp32 or int32, or of int64 that is on the host."""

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
        """Queue the copy to the host, so that the step's one synchronisation covers it too."""
        if self._work is not None:
            self._work.wait()
        host = self._accelerator.host_buffer(self._values.numel(), self._values.dtype)
        self._values = host.copy_(self._values, non_blocking=True)
        self._arrival = self._accelerator.mark()

    def result(self) -> list[Any]:
        if self._arrival is None:
            self.fetch()
        self._arrival.synchronize()
        totals = (self._values.view(-1, 4).long() << _DIGIT_SHIFTS).sum(1) if self._is_in_digits else self._values
        return totals.tolist()
