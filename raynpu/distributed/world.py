"""The process groups of one attempt: the device's own, and a gloo group for control."""

from __future__ import annotations

import os
import warnings
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from raynpu.accelerators.base import Accelerator
from raynpu.distributed.seat import Seat

T = TypeVar("T")

# Newer torch renames some collectives, to names that older torch lacks.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)


class World:
    def __init__(self, seat: Seat, accelerator: Accelerator, store: dist.Store, timeout_s: float) -> None:
        self.seat, self.accelerator = seat, accelerator
        self.rank, self.size = seat.rank, seat.size
        self.dp_rank, self.dp_size = seat.rank, seat.size
        # DeepSpeed reads these, and binds device LOCAL_RANK.
        os.environ.update(RANK=str(seat.rank), WORLD_SIZE=str(seat.size), LOCAL_RANK=str(seat.local_rank))
        timeout = timedelta(seconds=timeout_s)
        dist.init_process_group(accelerator.backend, store=store, rank=seat.rank, world_size=seat.size, timeout=timeout)
        self._group: Any = dist.group.WORLD
        self._control: Any = (
            self._group if accelerator.backend == "gloo" else dist.new_group(backend="gloo", timeout=timeout)
        )

    def close(self, wait: bool) -> None:
        """After a failure the groups of several ranks are left open: closing them could wait for a dead peer."""
        if wait:
            dist.all_reduce(torch.zeros(1), group=self._control)
        if wait or self.size == 1:
            dist.destroy_process_group()

    def collectives_started(self) -> int:
        """Among ranks that wait for each other, the one with the fewest is the one that they wait for."""
        total = 0
        for group in {self._group, self._control}:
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

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._control)
        return values


class PendingSum:
    """A sum over the ranks, in fp32 or int64, that the host need not wait for."""

    def __init__(self, values: torch.Tensor, world: World) -> None:
        self._accelerator = world.accelerator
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
        return self._values.tolist()
