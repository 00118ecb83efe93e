"""The TensorBoard tracker, which writes event files into the run folder."""

from __future__ import annotations

from typing import TYPE_CHECKING

from raynpu.tracking.trackers.base import TrackedRun, Tracker

if TYPE_CHECKING:
    from tensorboardX import SummaryWriter


class TensorBoard(Tracker):
    def __init__(self) -> None:
        self._writer: SummaryWriter | None = None
        self._last_step = 0

    def start(self, run: TrackedRun) -> None:
        from tensorboardX import SummaryWriter

        self._folder = run.folder / "tensorboard"
        self._new_writer = SummaryWriter

    def log(self, step: int, metrics: dict[str, float], time: float | None = None) -> None:
        if self._writer is None or step < self._last_step:
            self._close()
            # TensorBoard then hides the points that an abandoned attempt wrote from this step on.
            # Goodput is recorded as a job ends, at a step whose points stay valid.
            first_abandoned = step + 1 if "perf/goodput" in metrics else step
            # This fails if the run folder has vanished, which tensorboardX would recreate.
            self._folder.mkdir(exist_ok=True)
            self._writer = self._new_writer(
                str(self._folder), purge_step=first_abandoned, filename_suffix=f".{time}", flush_secs=5
            )
        self._last_step = step
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step, time)

    def finish(self, status: str) -> None:
        self._close()

    def _close(self) -> None:
        if self._writer is not None:
            self._writer.close()
