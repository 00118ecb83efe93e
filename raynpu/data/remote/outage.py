"""Retries requests while a store is down, and reports the wait through the rank's heartbeats."""

from __future__ import annotations

import ctypes
import mmap
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from raynpu.errors import RunFailed

Result = TypeVar("Result")

_POLL_S = 0.5
# A waiting reader renews its report at each poll, so the report of one that was killed expires.
_REPORT_LASTS_S = 1.5
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 5.0
# After a stop request, a brief outage is still waited out, so that the step can end with a checkpoint.
_STOP_GRACE_S = 5.0
# Outside a rank nothing has been trained yet, and a mistyped address is likelier than an outage.
_LIMIT_OUTSIDE_RANKS_S = 20.0


class Unreachable(Exception):
    """A request failed with a transient error, and may be retried."""


class Outage(RunFailed):
    """The store was unreachable for too long."""


class StoppedInOutage(Outage):
    """The rank was asked to stop, and cannot finish its step without the store."""


class _SharedState(ctypes.Structure):
    _fields_ = (("expires_at", ctypes.c_double), ("stop_requested", ctypes.c_bool), ("text", ctypes.c_char * 1024))


class OutageMonitor:
    """The current outage and the stop request, in memory that a rank shares with its forked loader processes."""

    def __init__(self) -> None:
        self._state = _SharedState.from_buffer(mmap.mmap(-1, ctypes.sizeof(_SharedState)))

    @property
    def outage(self) -> str | None:
        """A description of what a reader is waiting for, or None if no reader is waiting."""
        is_current = time.monotonic() < self._state.expires_at
        return str(self._state.text.decode(errors="replace")) if is_current else None

    @property
    def stop_requested(self) -> bool:
        return bool(self._state.stop_requested)

    def report(self, text: str) -> None:
        self._state.text = text.encode()[:1000]
        self._state.expires_at = time.monotonic() + _REPORT_LASTS_S

    def request_stop(self) -> None:
        self._state.stop_requested = True


# This is global because the task that opens the data knows nothing of its rank.
_monitors: list[OutageMonitor] = []


@contextmanager
def reporting_to(monitor: OutageMonitor) -> Iterator[None]:
    """Makes this process's reads report their outages to `monitor` within the block."""
    _monitors.append(monitor)
    try:
        yield
    finally:
        monitor.request_stop()
        _monitors.remove(monitor)


def longest_wait_s(data: Mapping[str, Any]) -> float:
    """Returns how long an outage may keep the other ranks waiting in a collective, given the `data` section."""
    return float(data.get("outage_timeout_s", 0)) if "s3://" in str(data) else 0.0


class Retrier:
    """Retries requests until they succeed, the timeout passes or the rank is asked to stop."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        # Reads that were queued behind the one that gave up must not each wait as long again.
        self._has_given_up = False

    def run(self, request: Callable[[], Result], name: str) -> Result:
        """Returns the result of `request`, and retries it while it raises Unreachable. Raises Outage on giving up."""
        monitor = _monitors[-1] if _monitors else None
        started = time.monotonic()
        call = _RepeatedCall(request)
        try:
            while not wait([call.result], _POLL_S).done:
                text = f"{name} cannot be read: {call.reason}."
                if monitor:
                    monitor.report(text)
                if error := self._reason_to_give_up(text, time.monotonic() - started, monitor):
                    self._has_given_up = True
                    raise error
        finally:
            call.abandoned.set()
        self._has_given_up = False
        result: Result = call.result.result()
        return result

    def _reason_to_give_up(self, text: str, waited_s: float, monitor: OutageMonitor | None) -> Outage | None:
        if monitor is None:
            if self._has_given_up or waited_s > min(self._timeout_s, _LIMIT_OUTSIDE_RANKS_S):
                return Outage(f"{text} Check the address and its endpoint_override, or run it again later.")
        elif monitor.stop_requested and (self._has_given_up or waited_s > _STOP_GRACE_S):
            return StoppedInOutage(f"{text} The step cannot end without it.")
        elif self._has_given_up or waited_s > self._timeout_s:
            return Outage(
                f"{text} That has lasted for data.outage_timeout_s={self._timeout_s:g} s. "
                "Run the job again when the store is back."
            )
        return None


class _RepeatedCall(Generic[Result]):
    """Retries a request with exponential backoff. It runs in a thread, since a frozen server raises no error."""

    def __init__(self, request: Callable[[], Result]) -> None:
        self.result: Future[Result] = Future()
        self.abandoned = threading.Event()
        self.reason = "the server does not answer"
        threading.Thread(target=self._repeat, args=[request], name="raynpu-request", daemon=True).start()

    def _repeat(self, request: Callable[[], Result]) -> None:
        pause_s = _FIRST_PAUSE_S
        while not self.abandoned.is_set():
            try:
                self.result.set_result(request())
                return
            except Unreachable as error:
                self.reason = str(error)
            except Exception as error:
                self.result.set_exception(error)
                return
            # Jitter spreads the ranks' retries. The global generator is seeded for the model, and is left alone.
            self.abandoned.wait(pause_s * random.SystemRandom().uniform(0.5, 1))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
