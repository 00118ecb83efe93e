"""Communication between pipeline stages: activations go forward, gradients go back, and results are broadcast."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import dropwhile
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raynpu.distributed.world import World

FORWARD = 1
BACKWARD = -1


class StageLinks:
    """Point-to-point links between the ranks that have the same position in neighbouring stages.

    With several chunks in a stage the links form a ring. Each link has a process group for each direction: a device
    runs a group's sends and receives in order, so two ranks that both sent first on one group would deadlock.
    """

    def __init__(self, world: World, is_ring: bool) -> None:
        self._world = world
        group = world.group_along(world.stages, world.stage_size)
        assert group is not None
        self.group = group
        self._outgoing: dict[int, dist.ProcessGroup | None] = {}
        self._incoming: dict[int, dist.ProcessGroup | None] = {}
        for stage in range(world.stages if is_ring else world.stages - 1):
            following = (stage + 1) % world.stages
            self._connect(stage, following, FORWARD)
            self._connect(following, stage, BACKWARD)
        self._sends: dict[int, deque[tuple[Any, Tensor]]] = {FORWARD: deque(), BACKWARD: deque()}
        self._waits: list[tuple[Any, Any]] = []
        # The events around each wait that the device may not have passed yet.
        self._open_waits: list[tuple[Any, Any]] = []
        self._host_waits = False
        world.awaits_stage = self._is_waiting

    def send(self, values: Tensor, direction: int) -> None:
        """Starts an asynchronous send to the neighbouring stage in `direction`."""
        values = values.detach().contiguous()
        sends = self._sends[direction]
        sends.append((dist.isend(values, self._neighbour(direction), self._outgoing[direction]), values))
        # A send holds its tensor, so they must not pile up with the micro-batches.
        if len(sends) > max_pending_sends(self._world.stages):
            with self._waiting():
                sends.popleft()[0].wait()

    def receive(self, shape: torch.Size, dtype: torch.dtype, direction: int) -> Tensor:
        """Receives a tensor that travels in `direction`."""
        values = torch.empty(shape, dtype=dtype, device=self._world.accelerator.device)
        with self._waiting():
            dist.recv(values, self._neighbour(-direction), self._incoming[direction])
        if direction == FORWARD and torch.is_grad_enabled():
            self._waits.append(self._open_waits[-1])
        return values

    def release(self, activations: Tensor) -> None:
        """Frees the forward sends up to that of `activations`, which have arrived, as their gradient has come back."""
        sends = self._sends[FORWARD]
        while any(values.data_ptr() == activations.data_ptr() for _, values in sends):
            sends.popleft()[0].wait()

    def take_waits(self) -> list[tuple[Any, Any]]:
        """Returns the device's events around each wait for activations in training, since the last call."""
        waits = self._waits
        self._waits = []
        return waits

    def finish_sends(self) -> None:
        with self._waiting():
            for sends in self._sends.values():
                while sends:
                    sends.popleft()[0].wait()

    def broadcast(self, tensors: list[Tensor], stage: int) -> list[Tensor]:
        """Broadcasts floating-point or boolean tensors from `stage`. The other stages need not know their shapes."""
        world = self._world
        forms = [[(tensor.shape, tensor.dtype) for tensor in tensors]]
        source = stage * world.stage_size + world.rank_in_stage
        with self._waiting():
            dist.broadcast_object_list(forms, source, self.group, world.accelerator.device)
        if world.stage != stage:
            tensors = [torch.empty(shape, device=world.accelerator.device) for shape, _ in forms[0]]
        wide = [tensor.float().contiguous() for tensor in tensors]
        for tensor in wide:
            dist.broadcast(tensor, source, self.group)
        return [tensor.to(dtype) for tensor, (_, dtype) in zip(wide, forms[0], strict=True)]

    def _connect(self, sender: int, receiver: int, direction: int) -> None:
        world = self._world
        size = self._world.stage_size
        pairs = [sorted([sender * size + place, receiver * size + place]) for place in range(size)]
        group = world.group(pairs, is_separate=True)
        probe = torch.zeros(1, device=world.accelerator.device)
        # A device builds its communicator at the first use, which blocks both hosts. Here all do so in one order.
        if world.stage == sender:
            self._outgoing[direction] = group
            dist.send(probe, self._neighbour(direction), group)
        elif world.stage == receiver:
            self._incoming[direction] = group
            dist.recv(probe, self._neighbour(-direction), group)

    def _neighbour(self, direction: int) -> int:
        return (self._world.rank + direction * self._world.stage_size) % self._world.size

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """Records that the enclosed code waits for another stage."""
        accelerator = self._world.accelerator
        start = accelerator.mark()
        self._host_waits = True
        yield
        # A new list, since another thread may be reading the old one.
        self._open_waits = [*dropwhile(lambda marks: marks[1].query(), self._open_waits), (start, accelerator.mark())]
        self._host_waits = False

    def _is_waiting(self) -> bool:
        """Returns whether this rank is waiting for another stage.

        On a CPU the host waits. With a device the host only queues the wait and blocks later, so the events tell.
        """
        try:
            self._world.accelerator.bind_thread()
            return self._host_waits or any(start.query() and not end.query() for start, end in self._open_waits)
        except RuntimeError:  # The device has failed, which the training thread reports.
            return False


def max_pending_sends(stages: int) -> int:
    """Returns how many sends may be pending in each direction. With this many, no schedule deadlocks."""
    return 2 * stages
