"""The devices of a job as the driver sees them, whoever provides them."""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Self

from raynpu.config.schema import Config
from raynpu.distributed.rank_info import Place, RankInfo
from raynpu.errors import InputError, Interrupted, RunFailed
from raynpu.launch.bad_devices import BadDevices
from raynpu.storage import Location
from raynpu.training.job import Job
from raynpu.training.messages import Committed, Message, Metrics, Report, Will, decode_report

_SETTLE_S = 2
_REMIND_EVERY_S = 15


@dataclass(frozen=True)
class GroupChange:
    """Why the present ranks must end. A planned change leaves time to save."""

    planned: bool
    reason: str


@dataclass(frozen=True)
class Holder:
    """A node's snapshots."""

    folder: str
    # Calls a method of that `SegmentFolder`, given by its name, on the node.
    ask: Callable[..., Future[Any]]


class NoWorkers(RunFailed):
    pass


class Launcher(ABC):
    # Whether a failed rank can be ended and started again.
    restarts = True

    def __init__(self, config: Config) -> None:
        self.config = config
        # These two say what has happened since `await_ranks` last returned. Each lost node has its reason.
        self.change: GroupChange | None = None
        self.lost_nodes: dict[str, str] = {}
        # The next ranks avoid these.
        self.excluded: frozenset[Place] = frozenset()
        # The nodes that can hold snapshots now.
        self.holders: dict[str, Holder] = {}
        # None where the ranks are on CPUs, or cannot avoid a device. `request` may set it.
        self.bad_devices: BadDevices | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(getattr(error, "exit_status", 1) if error else 0)

    def request(self, run: Location | None = None) -> None:  # noqa: B027
        """Prepare for a job, which trains `run` if any. Raises InputError if the cluster can never supply it."""

    @abstractmethod
    def arrange(self) -> list[RankInfo] | None:
        """Between attempts: act on what has changed. Returns the ranks, in order, once they can start."""

    @abstractmethod
    def poll(self, timeout_s: float) -> list[Report]:
        """The ranks' messages. This also keeps `change`, `lost_nodes` and `holders` current."""

    @abstractmethod
    def start(self, attempt: str, job: Job, ranks: list[RankInfo]) -> None: ...

    @abstractmethod
    def send(self, order: Message) -> None:
        """To all ranks of the attempt."""

    @abstractmethod
    def kill(self) -> None:
        """End them all. Each then gets its `Exited`."""

    @abstractmethod
    def close(self, status: int) -> None: ...

    def can_do_without(self, places: Collection[Place]) -> bool:
        """Whether there are, or may come, enough other devices."""
        return False

    def avoid_bad(self) -> dict[Place, str]:
        """Exclude what earlier jobs have found bad, and return it with the reasons. Call this after `request`."""
        known = self.bad_devices.read() if self.bad_devices else {}
        remedy = "`raynpu doctor` tests it again, and clears it if it passes."
        if known and not self.can_do_without(known):
            places = "\n".join(f"{place}: {reason}" for place, reason in known.items())
            raise InputError(f"Too few devices are left without what earlier jobs have found bad.\n{places}\n{remedy}")
        self.excluded = frozenset(known)
        return {place: f"An earlier job found it bad: {reason} {remedy}" for place, reason in known.items()}

    def partners(self, ranks: list[RankInfo]) -> dict[str, str]:
        """For each node of these ranks, another that takes the second copy of its snapshots."""
        return {}

    def release_idle_nodes(self) -> None:  # noqa: B027
        """Release the nodes that were kept only for a snapshot which is no longer needed."""

    def drop_node(self, node: str, reason: str) -> None:  # noqa: B027
        """Give up a node that does not answer."""

    def dismiss(self) -> None:  # noqa: B027
        """The job needs no more ranks."""

    def bequeath(self, will: Will) -> None:  # noqa: B027
        """For ranks that outlive a driver which is killed."""

    def bequeath_snapshot(self, will: Will | None) -> None:  # noqa: B027
        """The same for the nodes, while they write a snapshot to storage. None revokes it."""

    def show_step(self, metrics: Metrics) -> None:  # noqa: B027
        """This and the next two tell the cluster's own tools of the run. Any thread may call them."""

    def show_readings(self, node: str, readings: dict[str, float]) -> None:  # noqa: B027
        """Of a node's NPUs."""

    def show_checkpoint(self, committed: Committed) -> None:  # noqa: B027
        """One that has just been committed."""

    def shortage(self) -> str | None:
        """What is missing, while the ranks cannot start yet."""
        return None

    def await_ranks(
        self, on_wait: Callable[[str], None], interrupted: Callable[[], bool], at_most_s: float = float("inf")
    ) -> list[RankInfo]:
        started = time.monotonic()
        # In seconds since `started`.
        shortage_since = 0.0
        last_reminder = -float("inf")
        timeout_s = min(self.config.cluster.wait_timeout_s, at_most_s)
        self.poll(0)
        while True:
            ranks = self.arrange()
            self.change = None
            self.lost_nodes = {}
            if interrupted():
                raise Interrupted("Stopped while waiting for workers.")
            if ranks:
                return ranks
            waited = time.monotonic() - started
            shortage = self.shortage()
            # Workers that have their devices take a while to start, which a short deadline does not count.
            startup_s = 0 if shortage else self.config.recovery.slow_phase_timeout_s
            if waited > timeout_s + startup_s:
                reason = shortage or "They did not start."
                raise NoWorkers(f"No workers after cluster.wait_timeout_s={timeout_s:g} s. {reason}")
            # For a moment Ray shows the job's own devices as taken by someone else.
            if not shortage:
                shortage_since = waited
            is_lasting = waited - shortage_since > min(_SETTLE_S, timeout_s / 4)
            if is_lasting and waited - last_reminder > _REMIND_EVERY_S:
                on_wait(f"Waiting for workers, for at most {timeout_s - waited:.0f} s more. {shortage}")
                last_reminder = waited
            self.poll(0.1)


def read_pipes(connections: Iterable[Connection], timeout_s: float) -> tuple[list[Report], list[Connection]]:
    """Waits for reports. Returns all that there are, and the connections that have been closed."""
    reports = []
    closed = []
    for connection in wait(list(connections), timeout_s):
        assert isinstance(connection, Connection)
        try:
            while connection.poll():
                reports.append(decode_report(connection.recv_bytes()))
        except (EOFError, OSError):
            closed.append(connection)
    return reports, closed


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
