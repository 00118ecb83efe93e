"""An append-only JSON Lines file that survives a kill, a full disk or an unmounted one."""

import json
import mmap
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from raynpu.redaction import redact_all
from raynpu.run.side_files import warn_of_damage

Record = dict[str, Any]
_STEP = re.compile(rb'"step": ?(\d{1,18})')


class Journal:
    """One JSON Lines file of a run. Any thread may append to it, and a reader follows it with `read(offset)`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Runs before each write, and may raise OSError.
        self.guard: Callable[[], None] = lambda: None
        self._unwritten = bytearray()
        self._checked = False
        self._lock = threading.Lock()

    def append(self, record: Record) -> None:
        """Appends a record with its secrets redacted. A line that cannot be written waits in memory."""
        with self._lock, suppress(OSError):
            self._unwritten += json.dumps(redact_all(record)).encode() + b"\n"
            self._write(durably=False)

    def flush(self) -> None:
        """Writes and fsyncs every line so far, or raises OSError."""
        with self._lock:
            self._write(durably=True)

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    @property
    def ends_with_newline(self) -> bool:
        with self._mapped() as text:
            return text[-1:] == b"\n"

    def read(self, offset: int = 0) -> Iterator[tuple[Record, int]]:
        """Yields each complete, undamaged record from byte `offset` on, with the offset of the next line."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                offset += len(line)
                if record := parse_line(line, str(self.path)):
                    yield record, offset

    def backwards(self, containing: bytes = b"\n", end: int | None = None) -> Iterator[Record]:
        """Yields the records before `end` whose line has the text `containing`, last first. It parses no others."""
        if not self.size:
            return
        with self._mapped() as text:
            end = text.rfind(b"\n", 0, len(text) if end is None else end) + 1
            while (found := text.rfind(containing, 0, end)) >= 0:
                end = text.rfind(b"\n", 0, found) + 1
                if record := parse_line(text[end : text.find(b"\n", found)], str(self.path)):
                    yield record

    def highest_step(self, end: int) -> int:
        """Returns the highest step in the lines before `end`, or -1. It parses no JSON."""
        with self._mapped() as text:
            return max(map(int, _STEP.findall(text, 0, end)), default=-1)

    def first_offset(self, step: int, end: int) -> int:
        """Returns the offset of the first line before `end` whose step is at least `step`, or else `end`."""
        with self._mapped() as text:
            found = next((match.start() for match in _STEP.finditer(text, 0, end) if int(match[1]) >= step), None)
            return end if found is None else text.rfind(b"\n", 0, found) + 1

    def _mapped(self) -> mmap.mmap:
        with self.path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def _write(self, durably: bool) -> None:
        self.guard()
        with self.path.open("a+b", buffering=0) as file:
            if not self._checked:
                # Drop the half line that a killed job may have left.
                start = file.seek(max(file.seek(0, os.SEEK_END) - (1 << 20), 0))
                file.truncate(start + file.read().rfind(b"\n") + 1)
                self._checked = True
            while self._unwritten:
                del self._unwritten[: file.write(self._unwritten)]
            if durably:
                os.fsync(file.fileno())


def parse_line(line: bytes, origin: str) -> Record | None:
    """Returns a line's record, or None if the line is blank or damaged. Damage gives a warning."""
    # A machine that loses power leaves zeros where the last lines were to go, and the next job writes on after them.
    lost, _, line = line.rpartition(b"\0")
    try:
        record = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        record = None
    is_record = isinstance(record, dict) and _is_valid(record)
    if lost or (line.strip() and not is_record):
        warn_of_damage(f"A line of {origin}", "it is no whole record")
    return record if is_record else None


def _is_valid(record: Record) -> bool:
    if isinstance(event := record.get("event"), str):
        needs_step = event in ("checkpoint_saved", "checkpoint_deleted", "model_exported", "resumed")
        return type(record.get("time")) in (int, float) and (type(record.get("step")) is int or not needs_step)
    return type(record.get("step")) is int and "time" in record and set(map(type, record.values())) <= {int, float}
