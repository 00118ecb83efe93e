"""A job's devices on a Ray cluster: how many to take, which to avoid, and when to resize or move the group."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Collection

from ray.actor import ActorHandle

from raynpu.config.schema import Config
from raynpu.distributed.rank_info import Place
from raynpu.errors import RunFailed
from raynpu.launch.launcher import GroupChange
from raynpu.launch.placement import WorkerPlacement
from raynpu.launch.ray import private
from raynpu.launch.ray.connection import NODE_ID, RayNode, live_nodes, ray_node_name
from raynpu.launch.ray.demand import Demand
from raynpu.launch.ray.group import WorkerGroup
from raynpu.launch.ray.keeper import Arrival, Request
from raynpu.launch.ray.reserves import Quarantine, Reservations

# How long Ray gets to grant an elastic run the devices that are free, and then to place its workers on them.
_GRANT_S = 1
_PLACE_S = 15
_MAX_FAILED_STARTS = 3
_TRAIN_DEFAULTS = {
    # After this long without workers, Ray Train asks the driver whether to go on waiting.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",
    # The preemption watcher looks every 5 s and tells the ranks at a barrier. The driver looks every second.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    # `fit` has a thread of its own in the coordinator.
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
}


class RayDevices:
    """Decides how many workers the job has and where, and starts a `WorkerGroup` for them.

    Ray Train's own elastic policy counts devices that are excluded or that another job holds, so it is not used.
    """

    def __init__(self, config: Config, is_embedded: bool) -> None:
        # Ray's dashboard then lists the run. Without one, Ray Train's tracker would log an error twice a minute.
        self._variables = _TRAIN_DEFAULTS | {"RAY_TRAIN_ENABLE_STATE_TRACKING": str(int(private.has_dashboard()))}
        self._config = config
        self.demand = Demand(config, may_autoscale=not is_embedded)
        self._reservations, self._quarantine = Reservations(self.demand), Quarantine(self.demand)
        self.group: WorkerGroup | None = None
        self._placed: list[WorkerPlacement] = []
        self._excluded: frozenset[Place] = frozenset()
        self._must_regroup = self._must_quarantine = self._group_is_reserved = False
        self._failed_starts = 0
        self._granted_at = self._nodes_checked_at = self._size_checked_at = 0.0

    @property
    def poll_interval_s(self) -> float:
        """The interval at which Ray Train polls every worker, taking one checkpoint each time."""
        return float(os.environ.get("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S") or min(max(self.demand.most / 256, 0.5), 2))

    def place_ranks(
        self, excluded: frozenset[Place], coordinator: ActorHandle, name: str, run: str
    ) -> list[WorkerPlacement]:
        """Advances the next attempt's placement. Returns the workers in rank order, or [] until Ray has placed them.

        `name` is the name of the coordinator's actor, and `run` the address of the run folder.
        """
        if self.group:
            self._replace_workers(self.group, must_regroup=excluded != self._excluded)
        if self.group is None:
            if excluded != self._excluded or self._must_quarantine:
                self._reservations.release()
                self._quarantine.hold(excluded)
            self._excluded = excluded
            self._must_quarantine = False
            if size := self._next_size():
                self.group = WorkerGroup(coordinator, self._request(size, name, run))
                self._group_is_reserved = True
        # The reservations are kept until Ray Train asks for the devices, so another job has only a moment to take them.
        if self.group and self.group.round and self._group_is_reserved:
            self._group_is_reserved = False
            self.group.waiting_since = time.monotonic()
            self._reservations.release()
        if self.group is None or self.group.workers is None:
            return []
        usable = {node["NodeID"]: node for node in self.demand.nodes(excluded)}
        workers = [worker for worker in self.group.workers if worker.node_id in usable]
        self._placed = [self._locate(worker, usable[worker.node_id]) for worker in workers]
        if len(self._placed) < self.group.size or any(worker.place in excluded for worker in self._placed):
            self._must_regroup = True
            return []
        if not self._reservations.asked and self.group.size < self.demand.most:
            self._ask_for_more(self.group.size)
        self._size_checked_at = time.monotonic()
        self._failed_starts = 0
        return self._placed

    def poll(self) -> GroupChange | None:
        """Returns a reason to end the running workers: Ray Train has ended, a node is draining, or the run can grow."""
        if self.group is None:
            return None
        self.group.poll()
        if not self.group.is_admitted:
            return None
        if self.group.ending is not None:
            return GroupChange(False, f"Ray Train has ended the workers: {self.group.ending}")
        if not self._must_regroup and (reason := self._drain_reason() or self._growth_reason()):
            self._must_regroup = True
            return GroupChange(True, reason)
        return None

    def note_lost_node(self) -> None:
        self._must_regroup |= self._adapts_to_free_devices and self.group is not None

    def can_do_without(self, places: Collection[Place]) -> bool:
        return self.demand.supply(places) >= self._least(places) or self.demand.can_autoscale()

    def shortage(self) -> str | None:
        has_devices = self._reservations.granted() or (self.group and self.group.has_devices)
        return None if has_devices else self.demand.shortage(self._excluded, self._least(self._excluded))

    def dismiss_group(self) -> None:
        """Gives the devices back, without waiting for that."""
        self._reservations.release()
        if self.group:
            self.group.end()
            self._must_regroup = True
            self.group.is_admitted = False

    def close(self) -> None:
        self._end_group()
        self._quarantine.release()

    def _end_group(self) -> None:
        self.dismiss_group()
        if self.group:
            self.group.await_end()
        self.group = None
        self._must_regroup = False
        self._must_quarantine = True

    @property
    def _adapts_to_free_devices(self) -> bool:
        """Whether the number of workers, or their nodes, depend on what is free."""
        return self._least(self._excluded) < self.demand.most or self.demand.tensor_parallel > 1

    def _least(self, excluded: Collection[Place]) -> int:
        """Returns the fewest workers that the job accepts. After an exclusion, `workers: auto` goes on with fewer."""
        is_auto = self._config.cluster.worker_range is None
        return self._config.engine.replica_workers if excluded and is_auto else self.demand.least

    def _replace_workers(self, group: WorkerGroup, must_regroup: bool) -> None:
        """Has Ray Train restart workers that have run or failed, or ends the group if it must be placed anew."""
        if (group.errors or group.ending) and not (group.is_admitted or self._must_regroup):
            self._failed_starts += 1
            if self._failed_starts >= _MAX_FAILED_STARTS:
                reason = group.ending or next(iter(group.errors.values()))
                raise RunFailed(f"Ray Train's workers do not start: {reason}\n`raynpu doctor` checks the nodes.")
        # Another job may have taken the devices that were free.
        has_waited = not self._group_is_reserved and time.monotonic() - group.waiting_since > _PLACE_S
        is_late = self._adapts_to_free_devices and has_waited and not group.has_devices
        if must_regroup or self._must_regroup or group.ending is not None or is_late:
            self._end_group()
        elif group.is_admitted or group.errors:
            group.restart()

    def _next_size(self) -> int | None:
        """Returns the number of workers of the next group, or None while its reservations are pending.

        An elastic run first reserves the least that it needs, and then whatever else is free.
        """
        least = self._least(self._excluded)
        reserves = self._reservations
        if not self._adapts_to_free_devices:
            return least
        if not reserves.asked:
            reserves.ask(least, least, self._excluded)
        if (granted := len(reserves.granted())) < least:
            return None
        if reserves.asked == least:
            self._ask_for_more(least)
            self._granted_at = time.monotonic()
        if granted == self.demand.most or time.monotonic() - self._granted_at > _GRANT_S:
            return granted
        return None

    def _request(self, size: int, coordinator: str, run: str) -> Request:
        selector: dict[str, str] | list[dict[str, str]] = self.demand.selector(self._excluded)
        if self.demand.tensor_parallel > 1:
            # Ray Train places each worker by itself, so each is tied to the node on which its group was reserved.
            selector = [{NODE_ID: node} for node in self._reservations.granted()[:size]]
        variables = self._variables | {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": str(self.poll_interval_s)}
        variables |= {name: value for name, value in os.environ.items() if name.startswith("RAY_TRAIN_")}
        resources = self.demand.per_worker
        runtime_env = self._config.cluster.runtime_env
        return Request(uuid.uuid4().hex, coordinator, size, resources, selector, runtime_env, run, variables)

    def _locate(self, worker: Arrival, node: RayNode) -> WorkerPlacement:
        demand = self.demand
        cores = int(node["Resources"].get("CPU", 1))
        if self.group and (own := self._config.cluster.resources.get("CPU")):
            cores = max(int(own), 1) * sum(other.node_id == worker.node_id for other in self.group.workers or ())
        device_id = None if demand.device == "cpu" else str(worker.device_ids[demand.resource][0])
        return WorkerPlacement(ray_node_name(node), node["NodeManagerAddress"], cores, device_id)

    def _ask_for_more(self, size: int) -> None:
        self._reservations.ask(self.demand.most - size, self._config.engine.replica_workers, self._excluded)

    def _drain_reason(self) -> str | None:
        if time.monotonic() - self._nodes_checked_at < 1:
            return None
        self._nodes_checked_at = time.monotonic()
        draining = private.draining_nodes()
        names = {ray_node_name(node) for node in live_nodes() if node["NodeID"] in draining} if draining else set()
        return next((f"node {worker.node} is being drained" for worker in self._placed if worker.node in names), None)

    def _growth_reason(self) -> str | None:
        if (
            not self._reservations.asked
            or time.monotonic() - self._size_checked_at < self._config.cluster.resize_every_s
        ):
            return None
        self._size_checked_at = time.monotonic()
        return "the cluster's size has changed" if self._reservations.granted() else None
