"""An append-only JSON Lines file that outlasts a kill or a full disk."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from raynpu.redaction import redact_all


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._unwritten = b""
        self._checked = False
        self._lock = threading.Lock()

    def append(self, record: dict[str, Any]) -> None:
        """A line that finds no room waits in memory."""
        with self._lock, suppress(OSError):
            self._unwritten += json.dumps(redact_all(record)).encode() + b"\n"
            self._write(durably=False)

    def flush(self) -> None:
        """Raises OSError unless every line so far is on disk."""
        with self._lock:
            self._write(durably=True)

    def read(self, offset: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
        """Each whole line from `offset` on, with the offset after it."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                offset += len(line)
                try:
                    record = json.loads(line)
                except ValueError:
                    continue
                yield record, offset

    def _write(self, durably: bool) -> None:
        with self.path.open("a+b", buffering=0) as file:
            if not self._checked:
                # Drop the half line that a killed job may have left.
                start = file.seek(max(file.seek(0, os.SEEK_END) - (1 << 20), 0))
                file.truncate(start + file.read().rfind(b"\n") + 1)
                self._checked = True
            while self._unwritten:
                self._unwritten = self._unwritten[file.write(self._unwritten) :]
            if durably:
                os.fsync(file.fileno())
