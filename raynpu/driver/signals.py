"""Turns Ctrl-C and SIGTERM into a request to stop, for as long as there is work to save."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether a stop was requested. A second Ctrl-C raises KeyboardInterrupt."""
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        if number == signal.SIGINT and signal.SIGINT in received:
            raise KeyboardInterrupt
        received.append(number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
