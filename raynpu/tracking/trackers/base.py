"""The public base class of trackers."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raynpu.config.layers import Tree

DEFAULT_PROJECT = "raynpu"


@dataclass(frozen=True)
class TrackedRun:
    """The run that a `Tracker` records, as its `start` receives it.

    Attributes:
        name: The run's name.
        id: An id that is the same in every job of the run.
        folder: The run's folder on the driver's disk, which is local even if the storage is a URI.
        config: The run's config as in config.yaml, so with its secrets redacted.
    """

    name: str
    id: str
    folder: Path
    config: Tree


class Tracker:
    """The base class of trackers, which receive a run's metrics in the driver. Override the methods that you need.

    Name a subclass in `log.trackers`. Each job builds it from the entry's `arguments`. The constructor and the methods
    run in a thread of the tracker's own, so training does not wait for them. An exception becomes a warning.

    Example:
        >>> class PrintLoss(raynpu.Tracker):
        ...     def log(self, step, metrics):
        ...         if "train/loss" in metrics:
        ...             print(step, metrics["train/loss"])
        >>> raynpu.train("recipe.yaml", {"log.trackers": [PrintLoss]})
    """

    def start(self, run: TrackedRun) -> None:
        """Is called once in each job, before any record. If it raises, the job makes no further call.

        Args:
            run: The run's `name`, `id`, local `folder` and `config`.
        """

    def log(self, step: int, metrics: dict[str, float]) -> None:
        """Receives each record of metrics.jsonl in order, beginning with those that earlier jobs did not deliver.

        If it raises, the later records still come, and the next job starts again from the record that failed.

        Args:
            step: The record's step. A step may have several records. After a failure or a rollback the step goes back,
                and the last value counts.
            metrics: The record's values by name, such as `train/loss`.
        """

    def finish(self, status: str) -> None:
        """Is called when the job ends, unless the job has stopped waiting for the tracker or lost the run folder.

        Args:
            status: "finished", "failed" or "interrupted".
        """
