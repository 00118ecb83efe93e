"""The actor through which the driver, Ray Train's controller and the workers reach each other."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from typing import Any


class Mailbox:
    """Named queues. Ray keeps one sender's calls in order."""

    def __init__(self) -> None:
        self._queues: defaultdict[str, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)

    async def post(self, items: dict[str, list[Any]]) -> None:
        for name, batch in items.items():
            for item in batch:
                self._queues[name].put_nowait(item)

    async def collect(self, name: str, timeout_s: float) -> list[Any]:
        """Everything in a queue, as soon as there is something or the time is up."""
        queue, items = self._queues[name], []
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                items.append(await queue.get())
        return items + [queue.get_nowait() for _ in range(queue.qsize())]
