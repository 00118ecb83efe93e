"""The devices of a job as the driver sees them, whoever provides them."""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, Self

from raynpu.config.schema import Config
from raynpu.distributed.rank_info import Place, RankInfo
from raynpu.errors import Interrupted, RunFailed
from raynpu.snapshots.transfer import SnapshotHost
from raynpu.training.job import Job
from raynpu.training.messages import Message, Report

_SETTLE_S, _REMIND_EVERY_S = 2, 15


@dataclass(frozen=True)
class GroupChange:
    """Why the present ranks must end. A planned change leaves time to save."""

    planned: bool
    reason: str


class NoWorkers(RunFailed):
    pass


class Launcher(ABC):
    # Whether a failed rank can be ended and started again.
    restarts = True
    # Whether one bad device excludes its whole node.
    excludes_whole_nodes = False

    def __init__(self, config: Config[Any, Any]) -> None:
        self.config = config
        # These two say what has happened since `await_ranks` last returned. Each lost node has its reason.
        self.change: GroupChange | None = None
        self.lost_nodes: dict[str, str] = {}
        # The next ranks avoid these.
        self.excluded: frozenset[Place] = frozenset()
        # The nodes that can hold snapshots now.
        self.holders: dict[str, SnapshotHost] = {}
        # Gets the messages of the nodes themselves, which may come at any time.
        self.on_node_message: Callable[[Message], None] = lambda message: None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(getattr(error, "exit_status", 1) if error else 0)

    def request(self) -> None:  # noqa: B027
        """Request the devices, once. Raises InputError if the cluster can never supply them."""

    @abstractmethod
    def arrange(self) -> list[RankInfo] | None:
        """Between attempts: act on what has changed. Returns the ranks, in order, once they can start."""

    @abstractmethod
    def poll(self, timeout_s: float) -> list[Report]:
        """The ranks' messages. This also keeps `change`, `lost_nodes` and `holders` current."""

    @abstractmethod
    def start(self, attempt: str, job: Job, ranks: list[RankInfo]) -> None: ...

    @abstractmethod
    def send(self, order: Message, nodes: Iterable[str] | None = None) -> None:
        """To those nodes, or to all."""

    @abstractmethod
    def close(self, status: int) -> None: ...

    def can_do_without(self, places: Collection[Place]) -> bool:
        """Whether there are, or may come, enough other devices."""
        return False

    def partners(self, ranks: list[RankInfo]) -> dict[str, str]:
        """For each node of these ranks, another that takes the second copy of its snapshots."""
        return {}

    def release_idle_nodes(self) -> None:  # noqa: B027
        """Release the nodes that were kept only for a snapshot which is no longer needed."""

    def drop_node(self, node: str, reason: str) -> None:  # noqa: B027
        """Give up a node that does not answer."""

    def shortage(self) -> str | None:
        """What is missing, while the ranks cannot start yet."""
        return None

    def await_ranks(
        self, on_wait: Callable[[str], None], interrupted: Callable[[], bool], at_most_s: float = float("inf")
    ) -> list[RankInfo]:
        started = time.monotonic()
        # In seconds since `started`.
        shortage_since, last_reminder = 0.0, -float("inf")
        timeout_s = min(self.config.cluster.wait_timeout_s, at_most_s)
        self.poll(0)
        while True:
            ranks = self.arrange()
            self.change, self.lost_nodes = None, {}
            if interrupted():
                raise Interrupted("Stopped while waiting for workers.")
            if ranks:
                return ranks
            waited, shortage = time.monotonic() - started, self.shortage()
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


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
