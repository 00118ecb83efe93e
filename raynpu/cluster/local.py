"""`cluster.launcher=local`: ranks on this machine, without Ray."""

from __future__ import annotations

import os
import socket
import threading
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING, Any

from raynpu.accelerators.kinds import KINDS
from raynpu.cluster.fleet import Fleet, preload_for, usable_cores
from raynpu.cluster.host import Host
from raynpu.config.schema import Config
from raynpu.distributed.seat import Seat
from raynpu.errors import InputError, RunFailed
from raynpu.training.link import Link, Message, receive, send

if TYPE_CHECKING:
    from raynpu.accelerators.base import Accelerator


def local_fleet(config: Config[Any, Any]) -> Fleet:
    from raynpu.cluster import external

    if external.launch():
        return external.ExternalFleet(config)
    device, count = local_devices(config)
    wanted = config.cluster.worker_range
    workers = wanted[0] if wanted else config.useful_workers(count)
    if device != "cpu" and workers > count:
        raise InputError(f"The job needs {workers} {KINDS[device].resource}s, and this machine has {count}.")
    if workers == 1:
        return InProcessFleet(config, [local_seat(device, 0, 1)])
    return spawned_fleet(config, device, workers)


def spawned_fleet(config: Config[Any, Any], device: str, workers: int) -> Fleet:
    seats = [local_seat(device, rank, workers) for rank in range(workers)]
    return SpawnedFleet(config, seats, Host(device, preload_for(config, device), dict(os.environ)))


def local_devices(config: Config[Any, Any]) -> tuple[str, int]:
    """The kind of device to use on this machine, and how many it has."""
    named = config.cluster.device
    if named == "cpu":
        return "cpu", 1
    try:
        from raynpu.accelerators.base import accelerator_class
    except (ImportError, RuntimeError) as error:
        raise InputError(f"torch does not import: {error}\n`raynpu doctor` says what to fix.") from None
    if named != "auto":
        if not (count := accelerator_class(named).count()):
            variable = KINDS[named].visible_devices or ""
            mask = f" with {variable}={os.environ[variable]}" if variable in os.environ else ""
            raise InputError(f"cluster.device={named}, and torch finds none{mask}. `raynpu doctor` says why.")
        return named, count
    for kind in KINDS:
        with suppress(InputError):
            if count := accelerator_class(kind).count():
                break
    return kind, count


def local_accelerator(config: Config[Any, Any]) -> Accelerator:
    """This machine's first device, for work that needs no ranks."""
    from raynpu.accelerators.base import accelerator_class

    return accelerator_class(local_devices(config)[0])(0, config.npu)


def local_seat(device: str, index: int, count: int, **placement: Any) -> Seat:
    mask = os.environ.get(KINDS[device].visible_devices or "", "").split(",")
    device_id = None if device == "cpu" else mask[index].strip() if index < len(mask) and mask[0] else str(index)
    defaults: dict[str, Any] = {
        "rank": index,
        "size": count,
        "node": socket.gethostname(),
        "node_rank": 0,
        "address": "127.0.0.1",
    }
    return Seat(
        local_rank=index,
        local_size=count,
        device=device,
        cores=usable_cores(),
        device_id=device_id,
        **defaults | placement,
    )


class SpawnedFleet(Fleet):
    def __init__(self, config: Config[Any, Any], seats: list[Seat], host: Host) -> None:
        super().__init__(config)
        self._planned, self._host = seats, host

    def request(self) -> None:
        self.seats = self._planned

    def poll(self, timeout_s: float) -> list[Message]:
        messages: list[Message] = []
        try:
            while len(messages) < 1000 and self._host.connection.poll(0 if messages else timeout_s):
                messages.append(receive(self._host.connection))
        except (EOFError, OSError):
            raise RunFailed("The process that hosts the workers has ended. Run the job again to resume.") from None
        return messages

    def start(self, orders: list[Message]) -> None:
        for order in orders:
            self.tell(order)

    def tell(self, order: Message) -> None:
        with suppress(OSError):
            send(self._host.connection, order)

    def close(self, status: int) -> None:
        self._host.close()


class InProcessFleet(Fleet):
    """Rank 0 is a thread of the driver's process."""

    restarts = False

    def __init__(self, config: Config[Any, Any], seats: list[Seat]) -> None:
        super().__init__(config)
        self._planned = seats
        ours, theirs = Pipe()
        self._ranks: dict[Connection, int] = {ours: 0}
        self._pending: list[Message] = []
        self._attempt = 0
        self._link = Link(theirs, on_exit=lambda status: None)
        self._thread = threading.Thread(target=serve_attempts, args=[self._link], name="raynpu-rank", daemon=True)
        self._thread.start()

    def request(self) -> None:
        self.seats = self._planned

    def poll(self, timeout_s: float) -> list[Message]:
        messages, self._pending = self._pending, []
        for connection in [c for c in wait(list(self._ranks), timeout_s) if isinstance(c, Connection)]:
            try:
                while connection.poll():
                    messages.append(receive(connection))
            except (EOFError, OSError):
                messages.append(self._exit_of(self._ranks.pop(connection), on_order=False))
        ended = [message["rank"] for message in messages if message["kind"] in ("done", "failed")]
        return messages + [self._exit_of(rank, on_order=True) for rank in ended]

    def start(self, orders: list[Message]) -> None:
        self._attempt = orders[0]["attempt"]
        for connection, rank in self._ranks.items():
            send(connection, orders[rank])

    def tell(self, order: Message) -> None:
        if order["order"] == "kill":
            # These ranks cannot be killed from here. They are written off, and end when the job does.
            self._pending += [self._exit_of(seat.rank, on_order=True) for seat in self._planned]
            return
        for connection in self._ranks:
            with suppress(OSError):
                send(connection, order)

    def close(self, status: int) -> None:
        self.tell({"order": "exit", "status": status})
        while self._ranks:
            self._ranks.popitem()[0].close()
        self._thread.join(5)

    def _exit_of(self, rank: int, on_order: bool) -> Message:
        return {"kind": "exited", "attempt": self._attempt, "rank": rank, "code": 1, "on_order": on_order, "stack": ""}


def serve_attempts(link: Link) -> None:
    from raynpu.training.worker import run_attempt

    while not link.closed and (order := link.next_order())["order"] != "exit":
        run_attempt(link, order)
