"""The thread that keeps the records while an attempt runs."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Self

_CATCH_UP_S = 10


class Clerk:
    """It works in order. After an error it does nothing more, and the next call raises that error."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="raynpu-records")
        self._last: Future[None] = self._thread.submit(lambda: None)
        self._chore = self._last
        self._error: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._thread.shutdown(wait=not isinstance(error, KeyboardInterrupt), cancel_futures=error is not None)
        if self._error and not error:
            raise self._error

    def do(self, work: Callable[..., None], *arguments: Any) -> None:
        if self._error:
            raise self._error
        self._last = self._thread.submit(self._run, work, arguments)

    def do_unless_waiting(self, work: Callable[[], None]) -> None:
        """For a chore that comes round again and again."""
        if self._chore.done():
            self.do(work)
            self._chore = self._last

    def catches_up(self) -> bool:
        """Waits some seconds for the work so far, and returns whether that is done."""
        return not wait([self._last], _CATCH_UP_S).not_done

    def _run(self, work: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        try:
            if not self._error:
                work(*arguments)
        except BaseException as error:
            self._error = error
