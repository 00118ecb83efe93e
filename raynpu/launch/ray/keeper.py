"""The keeper, a job's one actor on a node. It holds snapshots, watches the ranks and batches their messages."""

from __future__ import annotations

import asyncio
import itertools
import os
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import psutil
import ray
from ray.actor import ActorHandle

from raynpu.checkpoint.snapshots.segments import SegmentFolder, clear_abandoned
from raynpu.launch.rank_process import RankProcess, dump_stacks, limit_exit_time
from raynpu.launch.ray.connection import NODE_ID
from raynpu.launch.ray.variables import rank_environment
from raynpu.training.messages import Exit, Exited, Heartbeat, Orphaned, encode, encode_report, type_of_report

NAMESPACE = "raynpu"
_CHECK_EVERY_S = 0.1
# How long a rank has to end itself, which Ray then does not report as a crash.
_EXIT_S = 1
# A keeper ends itself if `serve` is not called within this time, since its driver must have been killed.
_UNCLAIMED_S = 300
_CLOSED_S = 15
# Every worker of a job waits in a call to the coordinator, and Ray's default is 1,000.
_MAX_CONCURRENT_CALLS = 100_000


@dataclass(frozen=True)
class Request:
    """The arguments of one `fit` of Ray Train."""

    id: str
    coordinator: str
    workers: int
    resources: dict[str, float]
    # One selector for all workers, or a list with one for each.
    label_selector: dict[str, str] | list[dict[str, str]]
    runtime_env: dict[str, Any]
    # The address of the run folder.
    run: str
    # Ray Train's own settings, which it reads from the environment.
    variables: dict[str, str]


@dataclass(frozen=True)
class Arrival:
    """A Ray Train worker that has started, and waits to be admitted to an attempt as a rank."""

    rank: int
    node_id: str
    # By the name of Ray's resource, such as "NPU".
    device_ids: dict[str, list[str]]
    placement_group: str
    pid: int
    thread: int
    trace_descriptor: int


class Keeper:
    """Relays orders and reports between the driver and one node's ranks.

    The actor is detached, so that the ranks can save after the driver has been killed. It then ends itself.
    """

    def __init__(self, folder: str, variables: dict[str, str]) -> None:
        limit_exit_time()
        os.environ.update(rank_environment(dict(os.environ), variables))
        self._variables = variables
        self._folder = SegmentFolder(folder)
        self._folder.hold()
        clear_abandoned()
        self._actor = ray.get_runtime_context().current_actor
        self._unclaimed = threading.Timer(_UNCLAIMED_S, ray.kill, [self._actor])
        self._unclaimed.start()
        self._attempt = ""
        self._batch_s = 0.0
        self._folder_calls = 0
        self._processes: dict[tuple[str, int], RankProcess] = {}
        # Ray may run an async actor's calls in any order, so orders and reports have numbers.
        self._orders: defaultdict[tuple[str, int], asyncio.Future[bytes]] = defaultdict(asyncio.Future)
        self._early: dict[tuple[str, int, int], bytes] = {}
        self._next_numbers: defaultdict[tuple[str, int], int] = defaultdict(int)
        self._batch: dict[bytes | int, bytes] = {}
        self._is_due = asyncio.Event()

    async def lifeline(self) -> None:
        """Never returns. The driver owns the call's result, so waiting for that result fails when the driver dies."""
        await asyncio.Event().wait()

    async def serve(self, lifeline: list[ray.ObjectRef], stop_timeout_s: float) -> None:
        """Starts watching the ranks and the driver. `lifeline` is in a list, so that Ray does not wait for it."""
        self._unclaimed.cancel()
        self._serving = asyncio.create_task(self._serve(asyncio.wrap_future(lifeline[0].future()), stop_timeout_s))

    async def variables(self) -> dict[str, str]:
        """Returns the environment variables that the driver forwards to the ranks."""
        return self._variables

    async def ask_folder(self, method: str, *arguments: object) -> object:
        """Calls a method of this node's `SegmentFolder`, in a thread."""
        self._folder_calls += 1
        try:
            return await asyncio.to_thread(getattr(self._folder, method), *arguments)
        finally:
            self._folder_calls -= 1

    async def close(self) -> None:
        # The driver ends this actor next, unless it is killed first.
        asyncio.get_running_loop().call_later(_CLOSED_S, ray.kill, self._actor)
        self._serving.cancel()
        for process in self._processes.values():
            process.kill()
        self._folder.remove()

    async def begin(self, attempt: str, arrivals: list[Arrival], batch_s: float, start: bytes) -> None:
        """Starts an attempt: watches the processes of `arrivals`, and delivers `start` as their first order."""
        self._attempt = attempt
        self._batch_s = batch_s
        # Each earlier rank has died while it waited for an order, and its call is still open.
        for earlier in [key for key in self._orders if key[0] != attempt]:
            if not (order := self._orders.pop(earlier)).done():
                order.set_result(encode(Exit(status=1)))
        for arrival in arrivals:
            try:
                self._processes[attempt, arrival.rank] = _open_process(arrival)
            except psutil.NoSuchProcess:
                self._report(encode_report(Exited(on_order=False), attempt, arrival.rank))
        await self.deliver(attempt, 0, start)

    async def deliver(self, attempt: str, number: int, order: bytes) -> None:
        self._orders[attempt, number].set_result(order)

    async def end_ranks(self, attempt: str, number: int, order: bytes) -> None:
        """Dumps the ranks' stacks, delivers the order to exit, and kills the ranks that have not obeyed in time."""
        await self.order(attempt, 0)
        processes = list(self._processes.values())
        dump_stacks(processes)
        await self.deliver(attempt, number, order)
        for process in processes:
            asyncio.get_running_loop().call_later(_EXIT_S, process.kill)

    async def order(self, attempt: str, number: int) -> bytes:
        """Waits for the driver's order of that number, and returns it. The ranks call this."""
        return await asyncio.shield(self._orders[attempt, number])

    async def post(self, attempt: str, rank: int, number: int, line: bytes) -> None:
        """Queues a rank's report for the driver, in the order of the rank's numbers."""
        self._early[attempt, rank, number] = line
        while (key := (attempt, rank, self._next_numbers[attempt, rank])) in self._early:
            self._next_numbers[attempt, rank] += 1
            self._report(self._early.pop(key))

    async def collect(self) -> list[bytes]:
        """Waits until a batch of reports is due, and returns it. The driver calls this."""
        await self._is_due.wait()
        self._is_due.clear()
        batch = self._batch
        self._batch = {}
        return list(batch.values())

    def _report(self, line: bytes) -> None:
        kind = type_of_report(line)
        if not kind.is_routine:
            self._is_due.set()
        elif not self._batch:
            asyncio.get_running_loop().call_later(self._batch_s, self._is_due.set)
        # Only each rank's latest heartbeat matters.
        self._batch[line.partition(b"{")[0] if kind is Heartbeat else len(self._batch)] = line

    async def _serve(self, driver_died: asyncio.Future[None], stop_timeout_s: float) -> None:
        """Watches the ranks until the driver dies. Then gives them `stop_timeout_s` to save, and ends this actor."""
        while not driver_died.done():
            await self._check_processes()
        driver_died.exception()
        unused = next(number for number in itertools.count() if not self._orders[self._attempt, number].done())
        await self.deliver(self._attempt, unused, encode(Orphaned()))
        await self._on_orphaned()
        deadline = time.monotonic() + stop_timeout_s
        while self._is_needed() and time.monotonic() < deadline:
            await self._check_processes()
        await self.close()
        ray.kill(self._actor)

    async def _on_orphaned(self) -> None:
        pass

    def _is_needed(self) -> bool:
        return bool(self._processes or self._folder_calls)

    async def _check_processes(self) -> None:
        self._folder.hold()
        for (attempt, rank), process in list(self._processes.items()):
            if change := process.check():
                self._report(encode_report(change, attempt, rank))
            if isinstance(change, Exited):
                del self._processes[attempt, rank]
        await asyncio.sleep(_CHECK_EVERY_S)


def start_keeper(kind: type[Keeper], folder: str, node_id: str, variables: dict[str, str]) -> ActorHandle:
    """Starts an actor of the class `kind` on that node, or returns the one that already has the name `folder`."""
    options = {"name": folder, "namespace": NAMESPACE, "lifetime": "detached", "get_if_exists": True}
    actor_class = ray.remote(num_cpus=0, max_concurrency=_MAX_CONCURRENT_CALLS, label_selector={NODE_ID: node_id})(kind)
    return actor_class.options(**options).remote(folder, variables)


@cache
def keeper_named(folder: str) -> ActorHandle:
    """Returns the keeper whose snapshots are in `folder`, which is also the actor's name."""
    return ray.get_actor(folder, NAMESPACE)


def _open_process(arrival: Arrival) -> RankProcess:
    trace = None
    # Only Linux shows a process's open files.
    with suppress(OSError):
        trace = open(f"/proc/{arrival.pid}/fd/{arrival.trace_descriptor}", "rb")  # noqa: SIM115
    return RankProcess(arrival.pid, arrival.thread, trace or open(os.devnull, "rb"))
