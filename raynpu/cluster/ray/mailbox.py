"""The actor through which Ray Train's controller tells the driver about the workers."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ControllerStarted:
    # By reference, since the mailbox would import all of Ray Train to read the handle.
    controller: Any


@dataclass(frozen=True)
class WorkersPlaced:
    # Each one's node id, and its device ids by resource.
    workers: list[tuple[str, dict[str, list[str]]]]


@dataclass(frozen=True)
class WorkersEnded:
    # Ray's error for each worker that it lost, by its place in `WorkersPlaced.workers`.
    errors: dict[int, str]


Letter = ControllerStarted | WorkersPlaced | WorkersEnded


class Mailbox:
    """One queue for each group. Ray may run an async actor's calls in any order, so a sender waits for each."""

    def __init__(self) -> None:
        self._queues: defaultdict[str, asyncio.Queue[Letter]] = defaultdict(asyncio.Queue)

    async def post(self, group: str, letter: Letter) -> None:
        self._queues[group].put_nowait(letter)

    async def collect(self, group: str) -> Letter:
        return await self._queues[group].get()
