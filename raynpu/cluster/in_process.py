"""A rank that is a thread of the process which was started. It cannot be killed, and so is never restarted."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any

from raynpu.cluster.launcher import Launcher
from raynpu.config.schema import Config
from raynpu.distributed.rank_info import RankInfo
from raynpu.training.channel import DriverChannel
from raynpu.training.job import Job
from raynpu.training.messages import Done, Exit, Exited, Failed, Kill, Message, Report, Start, decode_report, encode
from raynpu.training.worker import run_attempt


class InProcessLauncher(Launcher):
    """Rank 0 is a thread of the driver's process."""

    restarts = False

    def __init__(self, config: Config[Any, Any], ranks: list[RankInfo]) -> None:
        super().__init__(config)
        self._ranks = ranks
        ours, theirs = Pipe()
        self._connections: dict[Connection, int] = {ours: 0}
        self._pending: list[Report] = []
        self._attempt = ""
        channel = DriverChannel(theirs, on_exit=lambda status: None)
        self._thread = threading.Thread(target=serve_attempts, args=[channel], name="raynpu-rank", daemon=True)
        self._thread.start()

    def arrange(self) -> list[RankInfo]:
        return self._ranks

    def poll(self, timeout_s: float) -> list[Report]:
        reports, self._pending = self._pending, []
        for connection in wait(list(self._connections), timeout_s):
            assert isinstance(connection, Connection)
            try:
                while connection.poll():
                    reports.append(decode_report(connection.recv_bytes()))
            except (EOFError, OSError):
                reports.append(self._exit_of(self._connections.pop(connection), on_order=False))
        ended = [report.rank for report in reports if isinstance(report.message, Done | Failed)]
        return reports + [self._exit_of(rank, on_order=True) for rank in ended]

    def start(self, attempt: str, job: Job, ranks: list[RankInfo]) -> None:
        self._attempt = attempt
        for connection, rank in self._connections.items():
            connection.send_bytes(encode(Start(attempt=attempt, job=job, ranks=[ranks[rank]])))

    def send(self, order: Message, nodes: Iterable[str] | None = None) -> None:
        if isinstance(order, Kill):
            # These ranks cannot be killed. They are reported as exited, and end with the job.
            self._pending += [self._exit_of(info.rank, on_order=True) for info in self._ranks]
            return
        for connection in self._connections:
            with suppress(OSError):
                connection.send_bytes(encode(order))

    def close(self, status: int) -> None:
        self.send(Exit(status=status))
        while self._connections:
            self._connections.popitem()[0].close()
        self._thread.join(5)

    def _exit_of(self, rank: int, on_order: bool) -> Report:
        return Report(self._attempt, rank, Exited(code=1, on_order=on_order))


def serve_attempts(channel: DriverChannel) -> None:
    while not channel.closed and not isinstance(order := channel.next_order(), Exit):
        if isinstance(order, Start):
            run_attempt(channel, order)
