"""The public base class of trackers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

DEFAULT_PROJECT = "raynpu"


@dataclass(frozen=True)
class TrackedRun:
    name: str
    # The same in every job of the run.
    id: str
    # On the driver's disk, also when the storage is a URI.
    folder: Path
    # As in config.yaml, so without the credentials in addresses.
    config: dict[str, Any]


class Tracker:
    """Receives a run's records in the driver. Name a subclass in `log.trackers`, and override what you need.

    Each job builds it from its `arguments`. The constructor and the methods run in one thread, which is the tracker's
    own, so training does not wait for them. An exception becomes a warning.
    """

    def start(self, run: TrackedRun) -> None:
        """Once in each job, before any record. `run` has `name`, `id`, `folder` and `config`."""

    def log(self, step: int, metrics: dict[str, float]) -> None:
        """Each record of metrics.jsonl, in order, beginning with those that earlier jobs did not deliver.

        A step may have several records. After a failure or a rollback the step goes back, and the last value counts.
        """

    def finish(self, status: str) -> None:
        """The job has ended as `finished`, `failed` or `interrupted`."""
