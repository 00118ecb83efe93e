"""Feeds one tracker from metrics.jsonl, so that its backlog is on disk and outlasts the job."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

from raynpu.config.arguments import resolved
from raynpu.config.extensions import BUILT_IN_TRACKERS, TrackerConfig
from raynpu.run.folder import RunFolder
from raynpu.run.journal import Record
from raynpu.tracking.trackers.base import TrackedRun, Tracker
from raynpu.tracking.trackers.process import TrackerProcess, TrackerProcessError
from raynpu.tracking.trackers.selection import OPTIONAL, tracker_class
from raynpu.tracking.trackers.tensorboard import TensorBoard

_POLL_S = 0.25
# The libraries buffer what they are given, and a kill loses it. So the next job sends this many steps again.
_BUFFERED_STEPS = 200


class _Abandoned(Exception):
    pass


class Feed:
    """A thread that builds one tracker and passes it every record from `offset` on, replayed steps included.

    `on_problem` is called for the first problem only.
    """

    def __init__(
        self,
        entry: TrackerConfig,
        run: RunFolder,
        tracked: TrackedRun,
        offset: int,
        say: Callable[[str], None],
        on_problem: Callable[[str], None],
    ) -> None:
        self._entry = entry
        self._run = run
        self._tracked = tracked
        self._say = say
        self._on_problem = on_problem
        # The journal offset at which the next job is to start.
        self.delivered = offset
        self._offset = offset
        self._step: int | None = None
        # Where each of the last steps begins in the journal.
        self._step_offsets: deque[int] = deque(maxlen=_BUFFERED_STEPS)
        self._process: TrackerProcess | None = None
        self._status: str | None = None
        self._has_failed = self._is_abandoned = False
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._work, name="raynpu-tracker", daemon=True)
        self._thread.start()

    def end(self, status: str) -> None:
        """Tells the thread to send the records that are left, and then to finish the tracker with `status`."""
        self._status = status
        self._ended.set()

    def wait(self, deadline: float) -> None:
        self._thread.join(max(deadline - time.monotonic(), 0))
        if self._thread.is_alive():
            self._fail("did not finish in time")

    def abandon(self) -> None:
        """Makes no further call to the tracker, and kills its process if it has one. A running call goes on."""
        self._is_abandoned = True
        self._ended.set()
        if self._process:
            self._process.kill()

    def _work(self) -> None:
        try:
            tracker = self._build()
            self._wait_for_folder()
            tracker.start(self._tracked)
            while (status := self._status) is None:
                self._send_new(tracker)
                self._ended.wait(_POLL_S)
            self._send_new(tracker)
            tracker.finish(status)
            if not self._has_failed:
                self.delivered = self._offset
        except BaseException as error:  # This includes SystemExit, which would end the thread silently.
            self._fail(_describe(error))
        finally:
            if self._process:
                self._process.kill()

    def _build(self) -> Tracker:
        cls = tracker_class(self._entry.name)
        arguments = resolved(self._entry.arguments)
        if self._entry.name not in OPTIONAL:
            return cls(**arguments)
        self._process = TrackerProcess(cls, arguments, self._say)
        self._process.build()
        return self._process

    def _send_new(self, tracker: Tracker) -> None:
        self._wait_for_folder()
        for record, offset in self._new_records():
            self._wait_for_folder()
            self._send(tracker, record)
            if record["step"] != self._step:
                self._step_offsets.append(self._offset)
            self._step = record["step"]
            self._offset = offset
            if not self._has_failed:
                self.delivered = self._step_offsets[0] if self._entry.name in BUILT_IN_TRACKERS else offset

    def _new_records(self) -> Iterator[tuple[Record, int]]:
        # A storage outage does not count as a failure of the tracker.
        with suppress(OSError):
            yield from self._run.metrics.read(self._offset)

    def _send(self, tracker: Tracker, record: Record) -> None:
        metrics = {name: value for name, value in record.items() if name not in ("step", "time")}
        try:
            if isinstance(tracker, TensorBoard):
                tracker.log(record["step"], metrics, record["time"])
            else:
                tracker.log(record["step"], metrics)
        except BaseException as error:  # The tracker may still accept the next record.
            self._fail(_describe(error))

    def _wait_for_folder(self) -> None:
        """Waits until the run folder is there and this job holds its lease, since trackers write to it."""
        while not self._is_abandoned:
            with suppress(OSError):
                return self._run.location.guard()
            time.sleep(_POLL_S)
        raise _Abandoned

    def _fail(self, problem: str) -> None:
        is_first = not self._has_failed
        self._has_failed = True
        if is_first and not self._is_abandoned:
            self._on_problem(problem)


def _describe(error: BaseException) -> str:
    text = str(error) if isinstance(error, TrackerProcessError) else f"{type(error).__name__}: {error}"
    return f"failed ({text})"
