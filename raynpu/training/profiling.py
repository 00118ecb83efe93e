"""Records the steps that `profile.steps` names, and puts the trace in the run folder."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from raynpu.accelerators.base import NoTrace
from raynpu.storage import Location
from raynpu.training.evaluation import publish
from raynpu.training.worker import Worker


class Profiler:
    """Starts and stops the device's profiler. The loop calls `before` and `after` around each step."""

    def __init__(self, worker: Worker, run: Location) -> None:
        self._worker = worker
        self._run = run
        self._options = worker.config.profile
        self._recording: ExitStack | None = None

    def covers(self, step: int) -> bool:
        return self._options.steps is not None and self._options.steps[0] <= step <= self._options.steps[1]

    def before(self, step: int) -> None:
        if self.covers(step) and self._recording is None:
            self._worker.channel.mark("profiling", slow=True)
            self._recording = ExitStack()
            if self._worker.info.rank in self._options.ranks:
                self._recording.enter_context(self._record(f"rank{self._worker.info.rank}-step{step}"))

    def after(self, step: int, last: bool) -> None:
        if self._recording is not None and (last or not self.covers(step + 1)):
            self._worker.channel.mark("profiling", slow=True)
            self._recording.close()
            self._recording = None

    @contextmanager
    def _record(self, name: str) -> Iterator[None]:
        with tempfile.TemporaryDirectory(prefix="raynpu-") as folder:
            try:
                with self._worker.accelerator.profile(self._options, folder, name):
                    yield
            except NoTrace as reason:
                self._worker.channel.warn(f"The profile {name} has no trace: {reason}. The rank's own log may say why.")
            if any(Path(folder).iterdir()):
                publish(self._worker.channel, Path(folder), self._run, f"profile/{name}")
