"""Reads and writes a run's folder, `<storage>/<name>/`."""

from __future__ import annotations

import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from raynpu.config.layers import Tree
from raynpu.config.schema import HOME_STORAGE
from raynpu.config.text import dump_yaml
from raynpu.errors import InputError
from raynpu.formats import RUN_FOLDER_VERSION, refuse_newer
from raynpu.redaction import redact_all
from raynpu.run.journal import Journal, Record
from raynpu.run.lease import Lease
from raynpu.run.remote_journal import JournalUploader, read_journal, stored_size
from raynpu.run.side_files import read_side_file
from raynpu.storage import Location

_RECORD_FILES = (
    *("config.yaml", "metrics.jsonl", "events.jsonl", "system.jsonl"),
    *("result.json", "mlflow.json", "trackers.json", "run.json"),
)

# A record with this metric says that a wrong device has spoilt so many steps after the record's own.
UNDONE_STEPS = "train/undone_steps"


class RunFolder:
    """A run's journals and small JSON files. Call `hold` and then `open` before writing.

    `location` is the folder in the run's storage, and `live` is the local folder that is written to. They are the same
    unless the storage is a URI, in which case `flush` uploads the live files, as with each checkpoint.
    """

    def __init__(self, location: Location) -> None:
        self.location = location
        self.name = location.name
        self.live = Path(location.path) if location.is_local else _mirror_of(location)
        self.metrics, self.events, self.system = (
            Journal(self.live / f"{n}.jsonl") for n in ("metrics", "events", "system")
        )
        self._live = Location.parse(self.live)
        self._lease: Lease | None = None
        # The size and modification time of each live file at its last upload.
        self._uploaded: dict[str, tuple[int, int]] = {}
        journals = (self.metrics, self.events, self.system)
        self._journal_uploaders = {journal.path.name: JournalUploader(journal.path) for journal in journals}
        self._uploading = threading.Lock()
        self.identity = read_side_file(location / "run.json")
        refuse_newer(location, self.identity.get("format_version", 1), RUN_FOLDER_VERSION)
        if location.is_local and self.identity.get("mirror_of"):
            raise InputError(f"{location} holds the live logs of {self.identity['mirror_of']}. Use that address.")

    def hold(self, lease: Lease) -> None:
        """Makes every later write check that this job still holds `lease`, and fetches a remote run's files."""
        self._lease, self.identity = lease, read_side_file(self.location / "run.json")
        if not self.location.is_local:
            self.live.mkdir(parents=True, exist_ok=True)
            self._refresh_mirror()
        self.location, self._live = self.location.guarded(lease.check), self._live.guarded(lease.check)
        for journal in (self.metrics, self.events, self.system):
            journal.guard = lease.check

    def open(self, new_id: bool = False) -> None:
        """Gives the run an id if it has none, or if `new_id` asks to make a copied folder a run of its own."""
        if new_id or not self.identity.get("id"):
            self.identity = {"format_version": RUN_FOLDER_VERSION, "id": uuid.uuid4().hex}
            (self.location / "run.json").write_json(self.identity)
        if not self.location.is_local:
            self.write("run.json", self.identity | {"mirror_of": _address(self.location)})

    @contextmanager
    def removed_unless_used(self, is_used: Callable[[], bool]) -> Iterator[None]:
        """Deletes a newly created folder if the block raises InputError and `is_used()` is false."""
        folders = (self.location, self._live)
        is_new = not self.location.exists()
        try:
            yield
        except InputError:
            if is_new and self._lease and not self._lease.lost and not is_used():
                for folder in folders:
                    folder.delete()
            raise

    def read(self, name: str) -> dict[str, Any]:
        return read_side_file(self._live / name)

    def write(self, name: str, value: Mapping[str, object]) -> None:
        (self._live / name).write_json(redact_all(value))

    def write_config(self, config: Tree) -> None:
        (self._live / "config.yaml").write([dump_yaml(redact_all(config)).encode()])

    def event(self, event: str, **fields: object) -> None:
        """Appends an event to events.jsonl."""
        self.events.append({"time": time.time(), "event": event, **fields})

    def events_named(self, *names: str) -> list[Record]:
        return [event for event, _ in self.events.read() if event.get("event") in names]

    def flush(self, ongoing: bool = False) -> None:
        """Makes the records so far durable in the run's storage, or raises OSError.

        While the job is `ongoing`, a large journal uploads only its new lines, and a large TensorBoard file may wait.
        """
        self.metrics.flush()
        self.events.flush()
        if self.location.is_local:
            return
        with self._uploading:
            # This goes first, so that its offsets never point past the end of the uploaded metrics.jsonl.
            self._upload("trackers.json")
            for uploader in self._journal_uploaders.values():
                uploader.upload(self.location, whole=not ongoing)
            for name in ("config.yaml", "result.json", "mlflow.json"):
                self._upload(name)
            # TensorBoard reads only whole files, so a large one waits until it has grown by a tenth.
            for name, size in (self._live / "tensorboard").sizes().items():
                uploaded, _ = self._uploaded.get(f"tensorboard/{name}", (0, 0))
                if not ongoing or uploaded < 1 << 20 or (size or 0) > 1.1 * uploaded:
                    self._upload(f"tensorboard/{name}")

    def _upload(self, name: str) -> None:
        """Uploads a live file if it has changed since its last upload."""
        if (self.live / name).exists():
            status = (self.live / name).stat()
            if self._uploaded.get(name) != (stamp := (status.st_size, status.st_mtime_ns)):
                (self._live / name).copy_to(self.location / name)
                self._uploaded[name] = stamp

    def _refresh_mirror(self) -> None:
        """Downloads the records if the local copy is stale.

        The run may have last trained on another machine, or the copy may be of a run that has since been deleted.
        """
        stored = self.location.sizes()
        is_same = self.read("run.json").get("id") == self.identity.get("id")
        if not is_same or self.events.size < stored_size(self.location, "events.jsonl"):
            (self._live / "tensorboard").delete()
            for name in _RECORD_FILES:
                (self.live / name).unlink(missing_ok=True)
                if name in stored and name in self._journal_uploaders:
                    (self._live / name).write([read_journal(self.location, name)])
                elif name in stored:
                    (self.location / name).copy_to(self._live / name)
        # A journal only grows, so a local copy that has the stored size needs no upload.
        for journal in (self.metrics, self.events, self.system):
            size = journal.size
            name = journal.path.name
            if size and size == stored.get(name) and journal.ends_with_newline:
                self._journal_uploaders[name].note_stored_whole(size)


def finite(metrics: dict[str, float]) -> dict[str, float]:
    """Returns the metrics without their NaN and infinite values, which JSON cannot hold."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def _address(location: Location) -> str:
    return str(location).partition("?")[0]


def _mirror_of(location: Location) -> Path:
    """Returns the local folder for a remote run's live files, with a hash in its name if the plain one is taken."""
    plain = Path(HOME_STORAGE).expanduser() / location.name
    owner = read_side_file(Location.parse(plain / "run.json")).get("mirror_of")
    distinct = plain.with_name(f"{plain.name}-{xxhash.xxh32_hexdigest(_address(location).encode())}")
    return plain if owner == _address(location) or not (plain.exists() or distinct.exists()) else distinct
