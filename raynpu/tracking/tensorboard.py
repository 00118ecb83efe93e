"""TensorBoard's event files, as a second record of the metrics."""

from contextlib import suppress
from pathlib import Path
from typing import Any


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None
        self._last_step = 0

    def write(self, step: int, time: float, metrics: dict[str, float]) -> None:
        # Ray Train brings this library along.
        from tensorboardX import SummaryWriter

        with suppress(OSError):
            if self._writer is None or step < self._last_step:
                self.close()
                # TensorBoard then hides the points that an abandoned attempt wrote from this step on.
                self._writer = SummaryWriter(
                    str(self._folder), purge_step=step, filename_suffix=f".{time}", flush_secs=5
                )
            for name, value in metrics.items():
                self._writer.add_scalar(name, value, step, time)
        self._last_step = step

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
