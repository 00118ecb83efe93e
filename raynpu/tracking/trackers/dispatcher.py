"""A job's trackers, and `trackers.json`, which holds how many bytes of metrics.jsonl each has received."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal

from pydantic import BaseModel, NonNegativeInt, ValidationError

from raynpu.config.schema import Config
from raynpu.redaction import redact_all
from raynpu.run.folder import RunFolder
from raynpu.run.side_files import warn_of_damage
from raynpu.tracking.trackers.base import TrackedRun
from raynpu.tracking.trackers.feed import Feed
from raynpu.tracking.trackers.selection import named_trackers

# How long an ended job waits for all its trackers together.
END_TIMEOUT_S = 30.0
END_TIMEOUT_IF_INTERRUPTED_S = 10.0
_SAVE_EVERY_S = 1
_FILE = "trackers.json"


class _Stored(BaseModel):
    format_version: Literal[1] = 1
    offsets: dict[str, NonNegativeInt]


class Dispatcher:
    """Runs a `Feed` for each of the config's trackers, and saves their offsets every second."""

    def __init__(self, config: Config, run: RunFolder, say: Callable[[str], None], warn: Callable[[str], None]) -> None:
        self._config = config
        self._run = run
        self._say = say
        self._warn = warn
        self._feeds: dict[str, Feed] = {}
        self._saved: dict[str, int] = {}
        self._ended = threading.Event()
        self._saver = threading.Thread(target=self._keep_saving, name="raynpu-tracker-offsets", daemon=True)

    def start(self, only_behind: bool = False) -> None:
        """Starts the trackers. A job that will record nothing passes `only_behind`, to skip those up to date."""
        if not (entries := named_trackers(self._config)):
            return
        run = self._run
        self._saved = self._read_offsets()
        for label, entry in entries.items():
            # A machine that loses power may lose the journal's last lines.
            offset = min(self._saved.get(label, 0), run.metrics.size)
            if offset < run.metrics.size or not only_behind:
                tracked = TrackedRun(run.name, run.identity["id"], run.live, redact_all(self._config.plain()))
                self._feeds[label] = Feed(entry, run, tracked, offset, self._say, partial(self._report, label))
        self._saver.start()

    def close(self, status: str) -> bool:
        """Finishes the trackers within a time limit. Returns whether any ran, and so may have left files to upload."""
        deadline = time.monotonic() + (END_TIMEOUT_IF_INTERRUPTED_S if status == "interrupted" else END_TIMEOUT_S)
        try:
            for feed in self._feeds.values():
                feed.end(status)
            for feed in self._feeds.values():
                feed.wait(deadline)
        finally:
            self.abandon()
        if self._saver.is_alive():
            self._saver.join()
        self._save_offsets()
        return bool(self._feeds)

    def abandon(self) -> None:
        self._ended.set()
        for feed in self._feeds.values():
            feed.abandon()

    def _report(self, label: str, problem: str) -> None:
        self._warn(f"The tracker {label} {problem}. The run is not affected, and metrics.jsonl has every record.")

    def _read_offsets(self) -> dict[str, int]:
        file = self._run.live / _FILE
        try:
            return _Stored.model_validate_json(file.read_bytes(), strict=True).offsets
        except FileNotFoundError:
            return {}
        except (OSError, ValidationError):
            warn_of_damage(str(file), "the trackers get every record again")
            return {}

    def _keep_saving(self) -> None:
        while not self._ended.wait(_SAVE_EVERY_S):
            self._save_offsets()

    def _save_offsets(self) -> None:
        offsets = self._saved | {label: feed.delivered for label, feed in self._feeds.items()}
        if offsets != self._saved:
            with suppress(OSError):
                self._run.write(_FILE, _Stored(offsets=offsets).model_dump())
                self._saved = offsets
