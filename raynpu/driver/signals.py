"""Turns Ctrl-C, SIGTERM and SIGHUP into a request to stop, for as long as there is work to save."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from raynpu.training.channel import stop_signals


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether a stop was requested. A second Ctrl-C raises KeyboardInterrupt."""
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        if number == signal.SIGINT and signal.SIGINT in received:
            raise KeyboardInterrupt
        received.append(number)

    with _handling(stop_signals(), handle):
        yield lambda: bool(received)


def as_interrupts() -> AbstractContextManager[None]:
    """Turns SIGTERM and SIGHUP into Ctrl-C, the only signal on which Ray Tune shuts down cleanly."""
    others = [number for number in stop_signals() if number != signal.SIGINT]
    return _handling(others, lambda *_: signal.raise_signal(signal.SIGINT))


@contextmanager
def _handling(numbers: Iterable[signal.Signals], handle: Callable[..., None]) -> Iterator[None]:
    earlier = {}
    if threading.current_thread() is threading.main_thread():
        earlier = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
