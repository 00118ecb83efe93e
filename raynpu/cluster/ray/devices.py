"""A job's devices on a Ray cluster: how many to take, which to avoid, and when to resize or move the group."""

from __future__ import annotations

import time
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import ray

from raynpu.cluster.launcher import GroupChange
from raynpu.cluster.placement import WorkerPlacement
from raynpu.cluster.ray import private
from raynpu.cluster.ray.connection import live_nodes, name_of
from raynpu.cluster.ray.demand import Demand, demand_of
from raynpu.cluster.ray.group import WorkerGroup
from raynpu.cluster.ray.mailbox import Mailbox
from raynpu.cluster.ray.reserves import Quarantine, Reserves
from raynpu.config.schema import Config
from raynpu.distributed.rank_info import Place

# How long Ray gets to grant an elastic run the devices that are free, and then to place its workers on them.
_GRANT_S, _PLACE_S = 1, 30


class RayDevices:
    """Ray Train's own elastic policy counts devices that are excluded or that another job holds, so it is not used."""

    def __init__(self, config: Config[Any, Any], may_autoscale: bool) -> None:
        self._config, self._may_autoscale = config, may_autoscale
        self.demand = self._first_demand = demand_of(config, may_autoscale)
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._mailbox: Any = ray.remote(Mailbox).options(num_cpus=0, label_selector=here).remote()
        self._reserves, self._quarantine = Reserves(self.demand), Quarantine(self.demand)
        self._group: WorkerGroup | None = None
        self._excluded: frozenset[Place] = frozenset()
        self._must_regroup = False
        self._granted_at = self._nodes_checked_at = self._size_checked_at = 0.0

    def arrange(self, excluded: frozenset[Place]) -> list[WorkerPlacement] | None:
        """Between attempts. Returns the workers once Ray has placed them."""
        if excluded != self._excluded or (self._group and self._must_replace(self._group)):
            self._end_group()
            self._excluded, self.demand = excluded, self._demand_without(excluded)
            self._quarantine.hold(excluded)
        if self._group is None and (size := self._next_size()):
            self._reserves.release()
            name = self._config.run.name or "job"
            self._group = WorkerGroup(self._mailbox, self.demand, size, self._excluded, name)
        if self._group is None or self._group.placed is None:
            return None
        if not self._reserves.asked and self._group.size < self.demand.most:
            self._ask_for_more(self._group.size)
        self._size_checked_at = time.monotonic()
        return self._group.placed

    def poll(self) -> GroupChange | None:
        if self._group is None:
            return None
        if reason := self._group.poll():
            if self._is_elastic:
                self._must_regroup = True
            return GroupChange(False, reason)
        if self._must_regroup or self._group.placed is None:
            return None
        if reason := self._drain_reason(self._group.placed) or self._growth_reason():
            self._must_regroup = True
            return GroupChange(True, reason)
        return None

    def can_do_without(self, places: Collection[Place]) -> bool:
        demand = self._demand_without(places)
        return demand.supply(places) >= demand.least or (self._may_autoscale and private.has_autoscaler(wait_s=0))

    def shortage(self) -> str | None:
        has_devices = self._group.has_devices if self._group else self._reserves.granted()
        return None if has_devices else self.demand.shortage(self._excluded)

    def close(self) -> None:
        self._end_group()
        self._quarantine.release()
        ray.kill(self._mailbox)

    @property
    def _is_elastic(self) -> bool:
        return self.demand.least < self.demand.most

    def _demand_without(self, excluded: Collection[Place]) -> Demand:
        """`workers: auto` takes what there is, so it goes on with fewer."""
        if excluded and self._config.cluster.worker_range is None:
            return replace(self._first_demand, least=self._config.engine.replica_workers)
        return self._first_demand

    def _must_replace(self, group: WorkerGroup) -> bool:
        if self._must_regroup:
            return True
        if group.placed is None:
            # Another job may have taken the devices that were free.
            return self._is_elastic and time.monotonic() - group.waiting_since > _PLACE_S and not group.has_devices
        return any(place.covers(worker.place) for worker in group.placed for place in self._excluded)

    def _next_size(self) -> int | None:
        """An elastic run first reserves the least that it needs, and then whatever else is free."""
        least, reserves = self.demand.least, self._reserves
        if not self._is_elastic:
            return least
        if not reserves.asked:
            reserves.ask(least, least, self._excluded)
        if (granted := reserves.granted()) < least:
            return None
        if reserves.asked == least:
            self._ask_for_more(least)
            self._granted_at = time.monotonic()
        if granted == self.demand.most or time.monotonic() - self._granted_at > _GRANT_S:
            return granted
        return None

    def _ask_for_more(self, size: int) -> None:
        self._reserves.ask(self.demand.most - size, self._config.engine.replica_workers, self._excluded)

    def _drain_reason(self, placed: list[WorkerPlacement]) -> str | None:
        if time.monotonic() - self._nodes_checked_at < 1:
            return None
        self._nodes_checked_at, draining = time.monotonic(), private.draining_nodes()
        names = {name_of(node) for node in live_nodes() if node["NodeID"] in draining} if draining else set()
        return next((f"node {worker.node} is being drained" for worker in placed if worker.node in names), None)

    def _growth_reason(self) -> str | None:
        if not self._reserves.asked or time.monotonic() - self._size_checked_at < self._config.cluster.resize_every_s:
            return None
        self._size_checked_at = time.monotonic()
        return "the cluster's size has changed" if self._reserves.granted() else None

    def _end_group(self) -> None:
        self._reserves.release()
        if self._group:
            self._group.end()
        self._group, self._must_regroup = None, False
