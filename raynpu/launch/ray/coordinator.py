"""The keeper of the driver's node. It also runs Ray Train's `fit`, so that the workers outlive a killed driver."""

from __future__ import annotations

import asyncio
import threading
from collections import defaultdict
from dataclasses import dataclass, field

from raynpu.launch.ray.keeper import Arrival, Keeper, Request
from raynpu.training.heir import commit_snapshot
from raynpu.training.messages import Will


@dataclass(frozen=True)
class Status:
    """An update for the driver about one `fit`.

    Ray Train starts the workers in rounds: the first, and one after each failure or fruitless wait.
    """

    round: int = 0
    # In rank order, once all have arrived.
    workers: list[Arrival] | None = None
    # Ray's error for each rank that it has lost.
    errors: dict[int, str] = field(default_factory=dict)
    # Once `fit` has ended: its error, or an empty text.
    ending: str | None = None


class _Fit:
    """The coordinator's state for one call of Ray Train's `fit`."""

    def __init__(self) -> None:
        self.is_wanted = True
        self.round = 0
        self.arrivals: dict[int, Arrival] = {}
        self.statuses: asyncio.Queue[Status] = asyncio.Queue()
        # By round: the `seats` that `admit` was given, and whether Ray Train may end the round's workers.
        self.attempts: defaultdict[int, asyncio.Future[tuple[str, dict[str, str]] | None]] = defaultdict(asyncio.Future)
        self.is_over: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)


class Coordinator(Keeper):
    """A keeper that also mediates between the driver and Ray Train. Each `id` is that of a `Request`."""

    def __init__(self, folder: str, variables: dict[str, str]) -> None:
        super().__init__(folder, variables)
        self._fits: defaultdict[str, _Fit] = defaultdict(_Fit)
        self._threads: list[threading.Thread] = []
        self._will: Will | None = None
        self._will_made_at = 0.0

    # The driver calls these.

    async def fit(self, request: Request) -> None:
        """Starts Ray Train's `fit` in a thread. `next_status` reports its progress and its end."""
        loop = asyncio.get_running_loop()
        fit = self._fits[request.id]

        def run() -> None:
            ending = ""
            try:
                from raynpu.launch.ray.train_run import run_ray_train

                run_ray_train(request)
            except Exception as error:
                ending = str(error) or type(error).__name__
            loop.call_soon_threadsafe(fit.statuses.put_nowait, Status(fit.round, ending=ending))

        self._threads.append(threading.Thread(target=run, daemon=True))
        self._threads[-1].start()

    async def next_status(self, id: str) -> Status:
        return await self._fits[id].statuses.get()

    async def admit(self, id: str, round: int, seats: tuple[str, dict[str, str]] | None) -> None:
        """Releases a round's waiting workers. `seats` is the attempt and the keepers by node id, or None to refuse."""
        if not (attempt := self._fits[id].attempts[round]).done():
            attempt.set_result(seats)

    async def end_round(self, id: str, round: int) -> None:
        """Refuses the round's workers if they still wait, and lets Ray Train go on to replace them."""
        await self.admit(id, round, None)
        self._fits[id].is_over[round].set()

    async def end_fit(self, id: str) -> None:
        """Ends the present round, and allows no further one."""
        self._fits[id].is_wanted = False
        await self.end_round(id, self._fits[id].round)

    async def hold_will(self, made_at: float, will: Will | None) -> None:
        """Keeps what is needed to commit a snapshot if the driver dies. `made_at` orders calls that overtake others."""
        if made_at > self._will_made_at:
            self._will = will
            self._will_made_at = made_at

    # Ray Train's controller and workers call these.

    async def begin_round(self, id: str) -> bool:
        """Starts the next round if the driver still wants workers, and returns whether it does."""
        fit = self._fits[id]
        if fit.is_wanted:
            fit.round = fit.round + 1
            fit.arrivals = {}
            fit.statuses.put_nowait(Status(fit.round))
        return fit.is_wanted

    async def arrive(self, id: str, arrival: Arrival, workers: int) -> tuple[str, str] | None:
        """Waits for `admit`. Returns the attempt and the name of the node's keeper, or None for an unwanted worker."""
        fit = self._fits[id]
        fit.arrivals[arrival.rank] = arrival
        if len(fit.arrivals) == workers:
            fit.statuses.put_nowait(Status(fit.round, [fit.arrivals[rank] for rank in range(workers)]))
        seats = await asyncio.shield(fit.attempts[fit.round])
        return seats and (seats[0], seats[1][arrival.node_id])

    async def report_errors(self, id: str, errors: dict[int, str]) -> None:
        """Passes Ray's errors to the driver, and waits until it ends the round.

        By then the driver has the other ranks' stacks, and has decided whether to go on with these devices.
        """
        fit = self._fits[id]
        fit.statuses.put_nowait(Status(fit.round, errors=errors))
        await fit.is_over[fit.round].wait()

    async def _on_orphaned(self) -> None:
        for id in list(self._fits):
            await self.end_fit(id)
        if self._will:
            self._threads.append(threading.Thread(target=commit_snapshot, args=[self._will, list(self._threads)]))
            self._threads[-1].start()

    def _is_needed(self) -> bool:
        return super()._is_needed() or any(thread.is_alive() for thread in self._threads)
