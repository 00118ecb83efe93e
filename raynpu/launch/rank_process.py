"""Watches a rank's process from its node, and reads its step and its stack even when it is frozen or dead."""

from __future__ import annotations

import atexit
import ctypes
import faulthandler
import mmap
import os
import re
import signal
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from typing import IO

import psutil

from raynpu.training.messages import Exited, Frozen

_STEP_BYTES = 8
_STACK_WAIT_S = 0.25
# The system call's number, since glibc names tgkill only from 2.30.
_TGKILL = {"x86_64": 234, "aarch64": 131}


def enable_stack_dumps(file: IO[bytes]) -> ctypes.c_int64:
    """Makes this rank dump its stack into `file` on a signal or a crash.

    Returns an integer that is memory-mapped to the start of `file`, in which the rank keeps its step.
    """
    file.write(bytes(_STEP_BYTES))
    file.flush()
    faulthandler.enable(file, all_threads=False)
    faulthandler.register(signal.SIGUSR1, file, all_threads=False)
    # Chained to the default action, so that a frozen rank which is woken for its stack does not train on.
    faulthandler.register(signal.SIGUSR2, file, all_threads=False, chain=True)
    return ctypes.c_int64.from_buffer(mmap.mmap(file.fileno(), _STEP_BYTES))


class RankProcess:
    """A handle to a rank's process, with the file that the rank has passed to `enable_stack_dumps`."""

    def __init__(self, pid: int, thread: int, trace: IO[bytes]) -> None:
        """Opens the process, or raises psutil.NoSuchProcess. `thread` is the kernel's id of the training thread."""
        self._process = psutil.Process(pid)
        self._thread = thread
        self._trace = trace
        self._is_frozen = self._was_told_to_end = False

    def check(self) -> Frozen | Exited | None:
        """Returns the change of state since the last call, if any. Do not call it again after an `Exited`."""
        status = self._status()
        if status is None:
            return self._ending()
        if self._is_frozen == (status == psutil.STATUS_STOPPED):
            return None
        self._is_frozen = not self._is_frozen
        return Frozen(frozen=self._is_frozen)

    def request_stack_dump(self) -> None:
        """Signals the training thread to dump its stack. This works even if the process is stopped or holds the GIL."""
        status = self._status()
        if status and sys.platform == "linux":
            number = signal.SIGUSR2 if status == psutil.STATUS_STOPPED else signal.SIGUSR1
            ctypes.CDLL(None).syscall(_TGKILL[os.uname().machine], self._process.pid, self._thread, int(number))
            with suppress(psutil.NoSuchProcess):
                self._process.resume()

    @property
    def is_stack_pending(self) -> bool:
        return self._status() is not None and len(self._read()) <= _STEP_BYTES

    def expect_end(self) -> None:
        """Marks the coming exit as ordered by the driver, unless the process has already gone without a stack."""
        # Such a process was dying already, and may be why the other ranks have failed.
        self._was_told_to_end = self._status() is not None or len(self._read()) > _STEP_BYTES

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.kill()

    def _status(self) -> str | None:
        with suppress(psutil.NoSuchProcess):
            # A process whose main thread has ended holds its device until the other threads have too.
            if (status := self._process.status()) != psutil.STATUS_ZOMBIE or self._process.num_threads() > 1:
                return status
        return None

    def _read(self) -> bytes:
        return b"" if self._trace.closed else os.pread(self._trace.fileno(), 1 << 16, 0)

    def _ending(self) -> Exited:
        with self._trace:
            trace = self._read()
        step = int.from_bytes(trace[:_STEP_BYTES], sys.byteorder)
        text = trace[_STEP_BYTES:].decode(errors="replace")
        crash = re.match(r"Fatal Python error: (.*)", text)
        stack = "".join(re.findall(r"  File .*\n", text)[:20])
        return Exited(on_order=self._was_told_to_end and not crash, step=step, stack=stack, crash=crash and crash[1])


def dump_stacks(processes: Collection[RankProcess]) -> None:
    """Has each process dump its stack, and marks its exit as ordered. Call this before killing the processes."""
    deadline = time.monotonic() + _STACK_WAIT_S
    for process in processes:
        process.request_stack_dump()
    while time.monotonic() < deadline and any(process.is_stack_pending for process in processes):
        time.sleep(0.005)
    # A stack is written line by line.
    time.sleep(0.005)
    for process in processes:
        process.expect_end()


def limit_exit_time(seconds: int = 30) -> None:
    """Has the kernel kill this process if its exit takes longer than that.

    Now and then a worker of Ray 2.61 deadlocks in Ray's C++ destructors. Ray has forgotten the process by then, so it
    would keep its memory and its device for good.
    """
    atexit.register(signal.alarm, seconds)
