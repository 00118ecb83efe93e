"""What passes between the stages of a pipeline: activations forward, gradients back, and results to all."""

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
    """Between the ranks that have the same place in their stages. With several chunks in a stage they form a ring.

    Each link has a group for each direction. A device runs a group's sends and receives in order, so two ranks that
    both sent first on one group would wait for each other.
    """

    def __init__(self, world: World, is_ring: bool) -> None:
        self._world = world
        self.group = world.group_along(world.stages, world.stage_size)
        self._outgoing: dict[int, Any] = {}
        self._incoming: dict[int, Any] = {}
        for stage in range(world.stages if is_ring else world.stages - 1):
            following = (stage + 1) % world.stages
            self._connect(stage, following, FORWARD)
            self._connect(following, stage, BACKWARD)
        self._sends: dict[int, deque[tuple[Any, Tensor]]] = {FORWARD: deque(), BACKWARD: deque()}
        self._waits: list[tuple[Any, Any]] = []
        # The marks around each wait that the device may not have passed yet.
        self._open_waits: list[tuple[Any, Any]] = []
        self._host_waits = False
        world.awaits_stage = self._is_waiting

    def send(self, values: Tensor, direction: int) -> None:
        values = values.detach().contiguous()
        sends = self._sends[direction]
        sends.append((dist.isend(values, self._neighbour(direction), self._outgoing[direction]), values))
        # A send holds its tensor, so they must not pile up with the micro-batches.
        if len(sends) > most_open_sends(self._world.stages):
            with self._waiting():
                sends.popleft()[0].wait()

    def receive(self, shape: torch.Size, dtype: torch.dtype, direction: int) -> Tensor:
        values = torch.empty(shape, dtype=dtype, device=self._world.accelerator.device)
        with self._waiting():
            dist.recv(values, self._neighbour(-direction), self._incoming[direction])
        if direction == FORWARD and torch.is_grad_enabled():
            self._waits.append(self._open_waits[-1])
        return values

    def release(self, activations: Tensor) -> None:
        """Their gradient has come back, so they have arrived, and so has all that was sent forward before them."""
        sends = self._sends[FORWARD]
        while any(values.data_ptr() == activations.data_ptr() for _, values in sends):
            sends.popleft()[0].wait()

    def take_waits(self) -> list[tuple[Any, Any]]:
        """The device's marks before and after each wait for activations in training, since the last call."""
        waits = self._waits
        self._waits = []
        return waits

    def finish_sends(self) -> None:
        with self._waiting():
            for sends in self._sends.values():
                while sends:
                    sends.popleft()[0].wait()

    def broadcast(self, tensors: list[Tensor], stage: int) -> list[Tensor]:
        """That stage's floating-point or boolean tensors. The others need not know their shapes."""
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
        accelerator = self._world.accelerator
        start = accelerator.mark()
        self._host_waits = True
        yield
        # A new list, since another thread may be reading the old one.
        self._open_waits = [*dropwhile(lambda marks: marks[1].query(), self._open_waits), (start, accelerator.mark())]
        self._host_waits = False

    def _is_waiting(self) -> bool:
        """On a CPU it is the host that waits. A device's host only queues the wait, and is held up somewhere later."""
        try:
            self._world.accelerator.bind_thread()
            return self._host_waits or any(start.query() and not end.query() for start, end in self._open_waits)
        except RuntimeError:  # The device has failed, which the training thread reports.
            return False


def most_open_sends(stages: int) -> int:
    """In each direction. With this many no schedule waits for a send whose receiver is waiting for it in turn."""
    return 2 * stages
