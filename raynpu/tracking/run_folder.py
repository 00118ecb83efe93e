"""`<storage>/<name>/`. When the storage is a URI, the live files are local and are uploaded with each checkpoint."""

from __future__ import annotations

import math
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from raynpu.config.schema import HOME_STORAGE
from raynpu.config.text import dump_yaml
from raynpu.errors import InputError
from raynpu.redaction import redact_all
from raynpu.storage import Location
from raynpu.tracking.journal import Journal

FORMAT_VERSION = 1
_RECORDS = ("config.yaml", "metrics.jsonl", "events.jsonl", "system.jsonl", "result.json", "mlflow.json", "run.json")


class RunFolder:
    def __init__(self, location: Location) -> None:
        """Reads only. `open` comes before any writing."""
        self.location, self.name = location, location.name
        self.live = Path(location.path) if location.is_local else _mirror_of(location)
        self.metrics, self.events, self.system = (
            Journal(self.live / f"{n}.jsonl") for n in ("metrics", "events", "system")
        )
        self._is_ours = False
        self.identity = self._read_json(location / "run.json")
        if self.identity.get("format_version", 1) > FORMAT_VERSION:
            raise InputError(f"{location} was written by a newer raynpu. Upgrade raynpu to open it.")
        if location.is_local and self.identity.get("mirror_of"):
            raise InputError(f"{location} holds the live logs of {self.identity['mirror_of']}. Use that address.")

    def open(self) -> None:
        """Call this while holding the lease."""
        self._is_ours = True
        self.live.mkdir(parents=True, exist_ok=True)
        if not self.location.is_local:
            self._refresh_mirror()
        if not self.identity:
            self.identity = {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex}
            (self.location / "run.json").write_json(self.identity)
        if not self.location.is_local:
            self.write("run.json", self.identity | {"mirror_of": _address(self.location)})

    @contextmanager
    def removed_unless_used(self, is_used: Callable[[], bool]) -> Iterator[None]:
        """Bad input leaves no new folder behind."""
        is_new = not self.location.exists()
        try:
            yield
        except InputError:
            if is_new and self._is_ours and not is_used():
                self.location.delete()
                Location.parse(self.live).delete()
            raise

    def read(self, name: str) -> dict[str, Any]:
        return self._read_json(Location.parse(self.live / name))

    def write(self, name: str, value: dict[str, Any]) -> None:
        Location.parse(self.live / name).write_json(redact_all(value))

    def write_config(self, config: dict[str, Any]) -> None:
        Location.parse(self.live / "config.yaml").write([dump_yaml(redact_all(config)).encode()])

    def event(self, event: str, **fields: Any) -> None:
        self.events.append({"time": time.time(), "event": event, **fields})

    def flush(self) -> None:
        """Raises OSError unless the records so far are safe in the run's storage."""
        self.metrics.flush()
        self.events.flush()
        for name in () if self.location.is_local else _RECORDS[:-1]:
            if (self.live / name).exists():
                Location.parse(self.live / name).copy_to(self.location / name)

    def _refresh_mirror(self) -> None:
        """The job may have last run on another machine, or the mirror may be of a run that was deleted since."""
        stored = self.location.sizes()
        events = self.events.path.stat().st_size if self.events.path.exists() else 0
        if self.read("run.json").get("id") == self.identity.get("id") and events >= (stored.get("events.jsonl") or 0):
            return
        for name in _RECORDS:
            (self.live / name).unlink(missing_ok=True)
            if name in stored:
                (self.location / name).copy_to(Location.parse(self.live / name))

    @staticmethod
    def _read_json(file: Location) -> dict[str, Any]:
        try:
            return dict(file.read_json())
        except (FileNotFoundError, ValueError):
            return {}
        except OSError as error:
            raise InputError(f"Cannot read {file}: {error}") from None


def finite(metrics: dict[str, float]) -> dict[str, float]:
    """JSON has no NaN, so such a value is left out."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def _address(location: Location) -> str:
    return str(location).partition("?")[0]


def _mirror_of(location: Location) -> Path:
    plain = Path(HOME_STORAGE).expanduser() / location.name
    owner = RunFolder._read_json(Location.parse(plain / "run.json")).get("mirror_of")
    distinct = plain.with_name(f"{plain.name}-{xxhash.xxh32_hexdigest(_address(location).encode())}")
    return plain if owner == _address(location) or not (plain.exists() or distinct.exists()) else distinct
