"""Launchers for ranks that the driver cannot restart: a thread of its own process, or torchrun's processes."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from raynpu.config.schema import Config
from raynpu.distributed.rank_info import RankInfo
from raynpu.launch.launcher import Launcher, read_pipes
from raynpu.training.channel import DriverChannel
from raynpu.training.job import Job
from raynpu.training.messages import Exit, Exited, Message, Release, Released, Report, Start, encode
from raynpu.training.release import release
from raynpu.training.worker import run_attempt


class ConnectedLauncher(Launcher):
    """Talks to ranks that are already running. `connections` maps each connection to its rank."""

    restarts = False

    def __init__(self, config: Config, ranks: list[RankInfo], connections: dict[Connection, int]) -> None:
        super().__init__(config)
        self._ranks = ranks
        self._connections = connections
        self._pending: list[Report] = []
        self._attempt = ""

    def place_ranks(self) -> list[RankInfo]:
        return self._ranks

    def poll(self, timeout_s: float) -> list[Report]:
        reports, closed = read_pipes(self._connections, 0 if self._pending else timeout_s)
        reports += [Report(self._attempt, self._connections.pop(each), Exited(on_order=False)) for each in closed]
        reports = reports + self._pending
        self._pending = []
        return reports

    def start(self, attempt: str, job: Job, ranks: list[RankInfo]) -> None:
        self._attempt = attempt
        for connection, rank in self._connections.items():
            connection.send_bytes(encode(Start(attempt=attempt, job=job, ranks=[ranks[rank]])))

    def send(self, order: Message) -> None:
        for connection in self._connections:
            with suppress(OSError):
                connection.send_bytes(encode(order))

    def kill(self) -> None:
        """Reports the ranks as exited. They cannot be killed, and end with the job."""
        self._pending += [Report(self._attempt, info.rank, Exited(on_order=True)) for info in self._ranks]

    def release_ranks(self) -> bool:
        """Waits for all ranks to answer a `Release`, which one that is stuck in a device's collective never does."""
        self.send(Release())
        waiting = {info.rank for info in self._ranks}
        deadline = time.monotonic() + self.config.recovery.device_timeout_s
        while waiting and time.monotonic() < deadline and len(self._connections) == len(self._ranks):
            waiting -= {rank for _, rank, message in self.poll(0.2) if isinstance(message, Released)}
        return not waiting

    def close(self, status: int) -> None:
        self.send(Exit(status=status))
        while self._connections:
            self._connections.popitem()[0].close()


class InProcessLauncher(ConnectedLauncher):
    """Runs a single rank as a thread of the driver's process, where a debugger reaches it."""

    def __init__(self, config: Config, info: RankInfo) -> None:
        ours, theirs = Pipe()
        super().__init__(config, [info], {ours: 0})
        self._thread = serve_attempts(DriverChannel(theirs, on_exit=lambda status: None))

    def close(self, status: int) -> None:
        super().close(status)
        self._thread.join(5)


def serve_attempts(channel: DriverChannel) -> threading.Thread:
    """Starts and returns a thread that runs each attempt that the driver orders, until it orders an exit."""

    def serve() -> None:
        rank = 0
        while not channel.closed and not isinstance(order := channel.next_order(), Exit):
            if isinstance(order, Start):
                rank = order.ranks[0].rank
                run_attempt(channel, order, order.ranks[0])
            elif isinstance(order, Release):
                release(channel.leftovers)
                channel.begin("release", rank)
                channel.send(Released())
                channel.end()

    thread = threading.Thread(target=serve, name="raynpu-rank", daemon=True)
    thread.start()
    return thread
