"""TensorBoard's event files, as a second record of the metrics."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any


class TensorBoard:
    def __init__(self, folder: Path, guard: Callable[[], None] = lambda: None) -> None:
        """While `guard` raises OSError, the points wait in memory."""
        self._folder, self._guard = folder, guard
        self._writer: Any = None
        self._last_step = 0
        self._waiting: deque[tuple[int, float, dict[str, float]]] = deque()

    def write(self, step: int, time: float, metrics: dict[str, float]) -> None:
        self._waiting.append((step, time, metrics))
        self._write_waiting()

    def close(self) -> None:
        self._write_waiting()
        if self._writer is not None:
            self._writer.close()

    def _write_waiting(self) -> None:
        with suppress(OSError):
            self._guard()
            while self._waiting:
                self._add(*self._waiting.popleft())

    def _add(self, step: int, time: float, metrics: dict[str, float]) -> None:
        # Ray Train brings this library along.
        from tensorboardX import SummaryWriter

        if self._writer is None or step < self._last_step:
            if self._writer is not None:
                self._writer.close()
            # TensorBoard then hides the points that an abandoned attempt wrote from this step on.
            self._writer = SummaryWriter(str(self._folder), purge_step=step, filename_suffix=f".{time}", flush_secs=5)
        self._last_step = step
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step, time)
