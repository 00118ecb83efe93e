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
    # Ray's error for each worker that it lost, by its index in `WorkersPlaced.workers`.
    errors: dict[int, str]


GroupEvent = ControllerStarted | WorkersPlaced | WorkersEnded


class Mailbox:
    """One queue for each group. Ray may run an async actor's calls in any order, so a sender waits for each."""

    def __init__(self) -> None:
        self._queues: defaultdict[str, asyncio.Queue[GroupEvent]] = defaultdict(asyncio.Queue)

    async def post(self, group: str, event: GroupEvent) -> None:
        self._queues[group].put_nowait(event)

    async def collect(self, group: str) -> GroupEvent:
        return await self._queues[group].get()
