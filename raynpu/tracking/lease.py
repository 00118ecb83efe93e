"""Keeps two live jobs out of one run folder, without comparing clocks."""

from __future__ import annotations

import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from raynpu.errors import InputError
from raynpu.storage import Location

RENEW_S = 2.0
EXPIRY_S = 20.0


def holds_lease(run: Location, token: str) -> bool:
    """A network filesystem may take a moment to show a new file."""
    for _ in range(10):
        if _read(run).get("token") == token:
            return True
        time.sleep(0.5)
    return False


def is_renewed(run: Location) -> bool:
    """Whether a job seems to hold the run. It compares clocks, so it is for showing and never for deciding."""
    written = run.filesystem.get_file_info((run / "lease.json").path).mtime
    return written is not None and time.time() - written.timestamp() < 3 * EXPIRY_S


class Lease:
    def __init__(self, run: Location, say: Callable[[str], None]) -> None:
        self._run, self._say = run, say
        self.token = uuid.uuid4().hex
        # Set when another job has taken over, which happens if this one was suspended beyond the expiry.
        self.lost = False
        self._released = threading.Event()
        self._renewing = threading.Thread(target=self._renew, name="raynpu-lease", daemon=True)

    def __enter__(self) -> Self:
        try:
            self._outwait(_read(self._run))
            self._write(0)
            # Of two jobs that start together, the one that wrote last goes on.
            time.sleep(0.1 if self._run.is_local else 1)
            if (holder := _read(self._run)).get("token") != self.token:
                raise self._refusal(holder)
        except OSError as error:
            raise InputError(f"Cannot write to run.storage at {self._run}: {error}") from None
        self._renewing.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewing.join(10)
        with suppress(OSError):
            if _read(self._run).get("token") == self.token:
                (self._run / "lease.json").delete()

    def _outwait(self, holder: dict[str, Any]) -> None:
        if not holder or (holder.get("process_space") == _process_space() and not _is_alive(holder.get("pid"))):
            return
        self._say(f"Another job holds this run. If it shows no life, its lease expires in {EXPIRY_S:g} s.")
        deadline = time.monotonic() + EXPIRY_S
        while time.monotonic() < deadline:
            time.sleep(0.25)
            if not (current := _read(self._run)):
                return
            if current != holder:
                raise self._refusal(current)

    def _refusal(self, holder: dict[str, Any]) -> InputError:
        return InputError(
            f"The run {self._run} is already running, as process {holder.get('pid')} on {holder.get('host')}.\n"
            f"Stop that job or choose another run.name. A killed job's lease expires after {EXPIRY_S:g} s."
        )

    def _write(self, beat: int) -> None:
        holder = {"host": socket.gethostname(), "pid": os.getpid(), "process_space": _process_space()}
        (self._run / "lease.json").write_json({"token": self.token, "beat": beat, "expiry_s": EXPIRY_S, **holder})

    def _renew(self) -> None:
        beat = 0
        while not self._released.wait(RENEW_S):
            # A storage outage is reported by whoever loses something to it.
            with suppress(OSError):
                if _read(self._run).get("token", self.token) != self.token:
                    self.lost = True
                    return
                self._write(beat := beat + 1)


def _read(run: Location) -> dict[str, Any]:
    try:
        return dict((run / "lease.json").read_json())
    except (FileNotFoundError, ValueError):
        return {}


def _process_space() -> str:
    """Equal only where process ids mean the same. Containers can share a host name."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return socket.gethostname()


def _is_alive(pid: Any) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
