"""The launcher whose ranks are Ray Train's workers."""

from __future__ import annotations

import itertools
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.actor import ActorHandle

from raynpu.checkpoint.snapshots.segments import new_folder_name
from raynpu.config.schema import Config
from raynpu.distributed.rank_info import Place, RankInfo
from raynpu.errors import InputError, RunFailed
from raynpu.launch.bad_devices import BadDevices
from raynpu.launch.launcher import Launcher, SnapshotHolder
from raynpu.launch.placement import rank_infos
from raynpu.launch.ray.connection import ClusterBadDevices, connection, live_nodes, ray_node_name
from raynpu.launch.ray.coordinator import Coordinator
from raynpu.launch.ray.devices import RayDevices
from raynpu.launch.ray.errors import is_kill_for_memory, reason_of
from raynpu.launch.ray.keeper import Keeper, start_keeper
from raynpu.launch.ray.metrics import RunMetrics
from raynpu.launch.ray.variables import forwarded_environment
from raynpu.storage import Location
from raynpu.training import messages
from raynpu.training.job import Job
from raynpu.training.messages import Message, Report, decode_report, encode

# Routine messages reach the driver in at most this many batches a second, from all nodes together.
_BATCHES_PER_S = 32
_MIN_BATCH_S = 0.25
_POLL_RAY_EVERY_S = 0.1
# How long the driver waits for Ray to say why a worker has died.
_REASON_S = 5
_CLOSING_S = 10
_MAX_FAILED_KEEPER_STARTS = 3
# When checkpoints come faster than Ray Train takes them, only this many of the newest are reported.
_MAX_UNREPORTED = 16


@dataclass(eq=False)
class _Node:
    name: str
    id: str
    folder: str
    keeper: ActorHandle
    # The sequence numbers for the present attempt's orders.
    numbers: Iterator[int] = field(default_factory=itertools.count)


class RayLauncher(Launcher):
    """Runs the ranks on a Ray cluster. The driver talks to one keeper on each node, never to each rank."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._cleanup = ExitStack()
        self._devices: RayDevices | None = None
        self._nodes: dict[str, _Node] = {}
        # A node keeps its folder's name, so that a new keeper there finds the earlier snapshots.
        self._folders: defaultdict[str, str] = defaultdict(new_folder_name)
        self._failed_openings: defaultdict[str, int] = defaultdict(int)
        self._inbox: queue.SimpleQueue[tuple[_Node, Future[list[bytes] | None]]] = queue.SimpleQueue()
        self._attempt = ""
        self._in_use = list[_Node]()
        self._sending = threading.Lock()
        # Exits that wait for Ray's reason, each with the time at which it is reported without one.
        self._unexplained: list[tuple[float, Report]] = []
        self._unreported: deque[messages.Committed] = deque(maxlen=_MAX_UNREPORTED)
        self._was_killed = self._has_idle_nodes = False
        self._polled_at = self._reported_at = 0.0

    def request(self, run: Location | None = None) -> None:
        config = self.config
        self._run = run.address if run else f"/{config.run.name or 'raynpu'}"
        if self._devices:
            return
        try:
            own_variables = ray.runtime_env.RuntimeEnv(**config.cluster.runtime_env).env_vars()
        except (TypeError, ValueError) as error:
            raise InputError(f"Ray refuses cluster.runtime_env: {error}") from None
        self._variables = forwarded_environment() | own_variables
        is_embedded = self._cleanup.enter_context(connection(config.cluster, config.engine.replica_workers))
        self._devices = RayDevices(config, is_embedded)
        self._metrics = RunMetrics(str(config.run.name))
        if self._devices.demand.device != "cpu":
            self.bad_devices = BadDevices(config.run.storage) if is_embedded else ClusterBadDevices()
        own_id = ray.get_runtime_context().get_node_id()
        self._home = next(ray_node_name(node) for node in live_nodes() if node["NodeID"] == own_id)
        self._open(self._home, own_id)

    def place_ranks(self) -> list[RankInfo] | None:
        assert self._devices is not None
        self._end_attempt()
        if self._home not in self._nodes:
            self._open(self._home, ray.get_runtime_context().get_node_id())
        home = self._nodes[self._home]
        if not (placed := self._devices.place_ranks(self.excluded, home.keeper, home.folder, self._run)):
            return None
        ids = {each.node: worker.node_id for each, worker in zip(placed, self._group.workers or (), strict=True)}
        for name in ids.keys() - self._nodes.keys():
            self._open(name, ids[name])
        return rank_infos(placed, self._devices.demand.device) if ids.keys() <= self.holders.keys() else None

    def start(self, attempt: str, job: Job, ranks: list[RankInfo]) -> None:
        by_node: defaultdict[str, list[RankInfo]] = defaultdict(list)
        for info in ranks:
            by_node[info.node].append(info)
        # A node may have been lost since the ranks were arranged, which the attempt then learns.
        self._in_use = [self._nodes[name] for name in by_node if name in self._nodes]
        self._attempt = attempt
        self._was_killed = False
        self._has_idle_nodes = False
        batch_s = max(len(by_node) / _BATCHES_PER_S, _MIN_BATCH_S)
        workers = self._group.workers
        for node in self._in_use:
            order = messages.Start(attempt=attempt, job=job, ranks=by_node[node.name])
            node.numbers = itertools.count(1)
            node.keeper.begin.remote(attempt, [workers[info.rank] for info in order.ranks], batch_s, encode(order))
        self._group.admit(attempt, defaultdict(str, {node.id: node.folder for node in self._in_use}))

    def poll(self, timeout_s: float) -> list[Report]:
        reports: list[Report] = []
        with suppress(queue.Empty):
            reports += self._receive(*self._inbox.get(timeout=min(timeout_s, _POLL_RAY_EVERY_S)))
            for _ in range(self._inbox.qsize()):
                reports += self._receive(*self._inbox.get_nowait())
        if self._devices and (not timeout_s or time.monotonic() - self._polled_at >= _POLL_RAY_EVERY_S):
            self._polled_at = time.monotonic()
            try:
                self.change = self._devices.poll() or self.change
            except ray.exceptions.RayError as error:
                raise RunFailed(f"The connection to the Ray cluster was lost: {error}") from None
            self._tidy_up(self._devices.poll_interval_s)
        return reports + self._explained_exits()

    def send(self, order: Message) -> None:
        self._deliver("deliver", order, self._in_use)

    def kill(self) -> None:
        self._was_killed = True
        self._deliver("end_ranks", messages.Exit(status=1), self._in_use)

    def send_will(self, will: messages.Will) -> None:
        self._deliver("deliver", will, self._in_use[:1])

    def send_snapshot_will(self, will: messages.Will | None) -> None:
        if home := self._nodes.get(self._home):
            home.keeper.hold_will.remote(time.monotonic(), will)

    def show_step(self, metrics: messages.Metrics) -> None:
        self._metrics.step(metrics)

    def show_readings(self, node: str, readings: dict[str, float]) -> None:
        self._metrics.readings(node, readings)

    def show_checkpoint(self, committed: messages.Committed) -> None:
        self._unreported.append(committed)

    def partners(self, ranks: list[RankInfo]) -> dict[str, str]:
        nodes = list(dict.fromkeys(info.node for info in ranks))
        if len(nodes) > 1:
            return dict(zip(nodes, [*nodes[1:], nodes[0]], strict=True))
        return {nodes[0]: self._home} if self._home in self.holders.keys() - nodes else {}

    def release_idle_nodes(self) -> None:
        self._has_idle_nodes = True

    def drop_node(self, node: str, reason: str) -> None:
        self.lost_nodes[node] = reason
        self.holders.pop(node, None)
        if dropped := self._nodes.pop(node, None):
            ray.kill(dropped.keeper)
        if self._devices and dropped in self._in_use:
            self._devices.note_lost_node()

    def can_do_without(self, places: Collection[Place]) -> bool:
        return self._devices is not None and self._devices.can_do_without(places)

    def shortage(self) -> str | None:
        return self._devices.shortage() if self._devices else None

    def dismiss(self) -> None:
        self._end_attempt()
        if self._devices:
            self._devices.dismiss_group()

    def close(self, status: int) -> None:
        with self._cleanup, suppress(ray.exceptions.RayError):
            if self._devices:
                self.dismiss()
                self._devices.close()
                self._devices = None
            self._release(list(self._nodes))

    @property
    def _group(self) -> Any:
        assert self._devices is not None
        return self._devices.group

    def _end_attempt(self) -> None:
        """Closes the attempt. Unless killed, the ranks report the last checkpoints and return, which ends the `fit`."""
        if self._attempt and not self._was_killed and self._devices:
            while self._unreported:
                self.send(self._unreported.popleft())
            self.send(messages.Dismissed())
            self._devices.dismiss_group()
        self._attempt = ""
        self._unexplained = []

    def _deliver(self, method: str, order: Message, nodes: list[_Node]) -> None:
        """Passes an order to that method of each node's keeper, with the order's sequence number."""
        encoded = encode(order)
        with self._sending:
            for node in nodes if self._attempt else ():
                getattr(node.keeper, method).remote(self._attempt, next(node.numbers), encoded)

    def _tidy_up(self, report_every_s: float) -> None:
        """Reports a waiting checkpoint to Ray Train if one is due, and releases idle nodes if that was asked for."""
        is_running = self._attempt and not self._was_killed
        if is_running and self._unreported and time.monotonic() - self._reported_at > report_every_s:
            self._reported_at = time.monotonic()
            self.send(self._unreported.popleft())
        if is_running and self._has_idle_nodes:
            self._has_idle_nodes = False
            self._release(self._nodes.keys() - {self._home, *(node.name for node in self._in_use)})

    def _open(self, name: str, id: str) -> None:
        """Starts a keeper on a node. The node joins `holders` once the keeper has answered."""
        folder = self._folders[name]
        kind = Coordinator if name == self._home else Keeper
        keeper = start_keeper(kind, folder, id, self._variables)
        self._nodes[name] = node = _Node(name, id, folder, keeper)
        self._listen(node, keeper.serve.remote([keeper.lifeline.remote()], self.config.recovery.stop_timeout_s))

    def _listen(self, node: _Node, answer: ray.ObjectRef) -> None:
        answer.future().add_done_callback(lambda done: self._inbox.put((node, done)))

    def _receive(self, node: _Node, answer: Future[list[bytes] | None]) -> list[Report]:
        """Handles a keeper's answer and asks for the next. The first is from `serve`, and later ones are batches."""
        if self._nodes.get(node.name) is not node:
            return []
        if error := answer.exception():
            self._on_lost(node, reason_of(error))
            return []
        self._listen(node, node.keeper.collect.remote())
        if node.name not in self.holders:
            self._failed_openings[node.name] = 0
            self.holders[node.name] = SnapshotHolder(
                node.folder, lambda *call: node.keeper.ask_folder.remote(*call).future()
            )
        reports = []
        for report in map(decode_report, answer.result() or ()):
            if isinstance(report.message, messages.Exited) and not report.message.on_order:
                self._unexplained.append((time.monotonic() + _REASON_S, report))
            else:
                reports.append(report)
        return reports

    def _explained_exits(self) -> list[Report]:
        """Returns the held-back exits whose reason Ray has given, or for which the wait for a reason is over.

        The keeper sees at once that a worker has died, but Ray Train says why only at its next poll.
        """
        errors = self._group.errors if self._unexplained and self._group else {}
        due = [each for each in self._unexplained if each[1].rank in errors or time.monotonic() > each[0]]
        self._unexplained = [each for each in self._unexplained if each not in due]
        reports = []
        for _, (attempt, rank, exited) in due:
            facts = {"reason": errors.get(rank, ""), "killed_for_memory": is_kill_for_memory(errors.get(rank, ""))}
            reports.append(Report(attempt, rank, exited.model_copy(update=facts)))
        return reports

    def _on_lost(self, node: _Node, reason: str) -> None:
        if node.name not in self.holders:
            self._failed_openings[node.name] += 1
        self.drop_node(node.name, reason)
        if self._failed_openings[node.name] >= _MAX_FAILED_KEEPER_STARTS:
            raise RunFailed(f"raynpu does not start on node {node.name}: {reason}\n`raynpu doctor` checks the nodes.")

    def _release(self, names: Collection[str]) -> None:
        wait([self._nodes[name].keeper.close.remote().future() for name in names if name in self.holders], _CLOSING_S)
        for name in names:
            self.holders.pop(name, None)
            ray.kill(self._nodes.pop(name).keeper)
