"""A rank's process, forked by its node: on standby first if there is time, then as the rank of one attempt."""

from __future__ import annotations

import ctypes
import faulthandler
import mmap
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from raynpu.distributed.rank_info import RankInfo
from raynpu.training.channel import DriverChannel, stop_signals
from raynpu.training.job import Job
from raynpu.training.messages import Exited, Message, Start, encode
from raynpu.training.worker import run_attempt, stand_by, standby_key

_PR_SET_PDEATHSIG = 1


def fork(work: Callable[[Connection], None], inherited: Iterable[Connection]) -> tuple[int, Connection]:
    """A child in a process group of its own, with a connection to this process and none of the `inherited`."""
    ours, theirs = Pipe()
    if pid := os.fork():
        theirs.close()
        return pid, ours
    try:
        for connection in (ours, *inherited):
            connection.close()
        os.setpgid(0, 0)
        work(theirs)
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


class RankProcess:
    def __init__(self, inherited: Iterable[Connection], standby_for: tuple[RankInfo, Job] | None = None) -> None:
        self._standby_for = standby_for
        self.key = standby_key(*standby_for) if standby_for else None
        self._stacks = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._step = ctypes.c_int64.from_buffer(mmap.mmap(-1, 8))
        # None while it stands by.
        self.order: Start | None = None
        self._was_killed = False
        self.pid, self.connection = fork(self._run, inherited)

    def start(self, order: Start) -> None:
        self.order = order
        self.send(order)

    def send(self, order: Message) -> None:
        with suppress(OSError):
            self.connection.send_bytes(encode(order))

    @property
    def has_ended(self) -> bool:
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def end_with_stack(self) -> None:
        """The process writes its stack and dies, even if it is stopped or holds the GIL."""
        self._was_killed = not self.has_ended
        # After a plain `kill`, any thread of a stopped process may take the signal while the main one runs on.
        # By number, since glibc names tgkill only from 2.30.
        if sys.platform == "linux":
            tgkill = {"x86_64": 234, "aarch64": 131}[os.uname().machine]
            ctypes.CDLL(None).syscall(tgkill, self.pid, self.pid, int(signal.SIGUSR1))
        os.kill(self.pid, signal.SIGCONT)

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)

    def close(self, wait_status: int) -> Exited:
        """For a process that has been reaped."""
        self.connection.close()
        with self._stacks:
            self._stacks.seek(0)
            # faulthandler writes the main thread last, with a heading before its frames.
            main_thread = self._stacks.read().split("\n\n")[-1]
            stack = "".join(main_thread.splitlines(keepends=True)[1:21])
        code = os.waitstatus_to_exitcode(wait_status)
        return Exited(code=code, on_order=self._was_killed, step=self._step.value, stack=stack)

    def _run(self, connection: Connection) -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # Forked ranks would otherwise all inherit the same state of numpy's generator.
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        faulthandler.enable()
        # Chained to the default action, so that a frozen rank which is woken for its stack does not train on.
        faulthandler.register(signal.SIGUSR1, self._stacks, chain=True)
        channel = DriverChannel(connection, os._exit, self._step)
        for number in stop_signals():
            signal.signal(number, lambda *_: setattr(channel, "stop_requested", True))
        if self._standby_for:
            stand_by(*self._standby_for)
        order = channel.next_order()
        assert isinstance(order, Start)
        run_attempt(channel, order)
