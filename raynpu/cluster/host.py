"""The process that forks the ranks of one Ray worker, or of a local run, and outlives them.

It does the slow imports once, so that a restart costs a fork. It can also stop a rank that no longer answers.
It has one thread, which keeps forking safe, and it never touches a device.
"""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import importlib
import mmap
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import IO, NoReturn

from raynpu.config.environment import hidden_module
from raynpu.training.link import Link, Message, receive, send, stop_signals

_PR_SET_PDEATHSIG = 1
_START = "import pkgutil, sys; sys.path.append(sys.argv[1]); pkgutil.resolve_name(sys.argv[2])(*sys.argv[3:])"


class Host:
    """The owner's end. The host ends, and ends its ranks, when this closes or the owner dies."""

    _entry = f"{__name__}:serve"

    def __init__(self, device: str, preload: list[str], environment: dict[str, str]) -> None:
        self.connection, theirs = Pipe()
        if device == "cpu":
            environment = {"TORCH_CPP_LOG_LEVEL": "ERROR", **environment, "CUDA_VISIBLE_DEVICES": ""}
        package_root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, package_root, self._entry, str(theirs.fileno()), device, *preload],
            pass_fds=[theirs.fileno()],
            env={**environment, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
            stdin=subprocess.DEVNULL,
            stdout=2,
            # Ctrl-C is for the driver, which then asks the ranks to save.
            start_new_session=True,
        )
        theirs.close()

    def close(self) -> None:
        self.connection.close()
        try:
            self._process.wait(1)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


@dataclass
class _Rank:
    sender: Message
    pid: int
    connection: Connection
    stacks: IO[str]
    step: ctypes.c_int64
    killed: bool = False


def serve(descriptor: str, device: str, *preload: str) -> NoReturn:
    warm_up(device, preload)
    host_ranks_for(Connection(int(descriptor)))


def warm_up(device: str, preload: Iterable[str]) -> None:
    for number in stop_signals():
        signal.signal(number, lambda *_: None)
    if device == "cpu":
        sys.modules["torch_npu"] = None  # type: ignore[assignment]
    os.environ["DS_ACCELERATOR"] = device
    gc.disable()
    for module in ("raynpu.training.worker", *preload):
        # The rank meets the same error, and reports it. DeepSpeed would bring MLflow along.
        with suppress(Exception), hidden_module("mlflow"):
            importlib.import_module(module)
    # The collector then leaves these objects alone, and their pages stay shared with the ranks.
    gc.freeze()
    gc.enable()
    # A rank on a GPU or NPU has most of its imports still to do.
    gc.set_threshold(100_000)


def host_ranks_for(owner: Connection) -> NoReturn:
    ranks: list[_Rank] = []
    try:
        while True:
            lines = [rank.connection for rank in ranks if not rank.connection.closed]
            # A rank whose line has closed is about to end. Otherwise only a frozen one needs looking for.
            for ready in wait([owner, *lines], 0.25 if len(lines) == len(ranks) else 0.01):
                if ready is owner:
                    _obey(receive(owner), ranks, owner)
                else:
                    _relay(ready, owner)  # type: ignore[arg-type]
            for message in _reap(ranks, owner):
                send(owner, message)
    finally:
        _kill(ranks, [])
        os._exit(0)


def _obey(order: Message, ranks: list[_Rank], owner: Connection) -> None:
    if order["order"] == "kill":
        _kill(ranks, order["dump"])
        return
    if order["order"] == "start":
        ranks.append(_fork(order, [owner, *(rank.connection for rank in ranks)]))
    for rank in ranks[-1:] if order["order"] == "start" else ranks:
        with suppress(OSError):
            send(rank.connection, order)


def _relay(connection: Connection, owner: Connection) -> None:
    try:
        data = connection.recv_bytes()
    except (EOFError, OSError):
        connection.close()
    else:
        owner.send_bytes(data)


def _fork(order: Message, inherited: list[Connection]) -> _Rank:
    ours, theirs = Pipe()
    stacks = tempfile.TemporaryFile("w+")  # noqa: SIM115
    step = ctypes.c_int64.from_buffer(mmap.mmap(-1, 8))
    if pid := os.fork():
        theirs.close()
        return _Rank({"attempt": order["attempt"], "rank": order["seat"]["rank"]}, pid, ours, stacks, step)
    try:
        for connection in (ours, *inherited):
            connection.close()
        _run_rank(theirs, stacks, step)
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def _run_rank(connection: Connection, stacks: IO[str], step: ctypes.c_int64) -> None:
    from raynpu.training.worker import run_attempt

    # Its own group, so that its loading processes can be ended with it.
    os.setpgid(0, 0)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # The ranks would otherwise all draw what their host was about to.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, stacks)
    link = Link(connection, os._exit, step)
    for number in stop_signals():
        signal.signal(number, lambda *_: setattr(link, "stop_requested", True))
    run_attempt(link, link.next_order())


def _signal_main_thread(pid: int, number: int) -> None:
    """After a plain `kill`, any thread of a stopped process may take the signal while the main one runs on."""
    # By number, since glibc names tgkill only from 2.30.
    tgkill = {"x86_64": 234, "aarch64": 131}[os.uname().machine]
    ctypes.CDLL(None).syscall(tgkill, pid, pid, int(number))


def _kill(ranks: list[_Rank], dump: list[int]) -> None:
    """A rank in `dump` first writes its stack, which works even if it is stopped or holds the GIL."""
    asked = [rank for rank in ranks if rank.sender["rank"] in dump]
    for rank in ranks:
        rank.killed = not os.waitid(os.P_PID, rank.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    for rank in ranks:
        if rank in asked:
            _signal_main_thread(rank.pid, signal.SIGUSR1)
        os.kill(rank.pid, signal.SIGCONT if rank in asked else signal.SIGKILL)
    for rank in asked:
        time.sleep(0.2)
        os.kill(rank.pid, signal.SIGKILL)


def _reap(ranks: list[_Rank], owner: Connection) -> Iterator[Message]:
    for rank in list(ranks):
        pid, status = os.waitpid(rank.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if pid and (os.WIFSTOPPED(status) or os.WIFCONTINUED(status)):
            yield {"kind": "frozen", **rank.sender, "frozen": os.WIFSTOPPED(status)}
        elif pid:
            ranks.remove(rank)
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
            while not rank.connection.closed and rank.connection.poll():
                _relay(rank.connection, owner)
            rank.connection.close()
            with rank.stacks:
                rank.stacks.seek(0)
                # The main thread comes last.
                stack = "".join(rank.stacks.read().split("\n\n")[-1].splitlines(keepends=True)[:21])
            ending = {"code": os.waitstatus_to_exitcode(status), "step": rank.step.value, "stack": stack}
            yield {"kind": "exited", **rank.sender, "on_order": rank.killed, **ending}
