"""Ranks on the devices that Ray Train's workers hold."""

from __future__ import annotations

import os
import time
from collections.abc import Collection
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from raynpu.cluster.local import start_spawner
from raynpu.cluster.node_launcher import NodeLauncher
from raynpu.cluster.placement import rank_infos
from raynpu.cluster.ray.address import will_embed
from raynpu.cluster.spawner import RankSpawner
from raynpu.config.environment import scoped_environment
from raynpu.config.schema import Config
from raynpu.distributed.rank_info import Place, RankInfo
from raynpu.errors import RunFailed
from raynpu.training.imports import node_modules
from raynpu.training.messages import Preload, Report

if TYPE_CHECKING:
    from raynpu.cluster.ray.devices import RayDevices

_TRAIN_DEFAULTS = {
    # An elastic run may first ask for a node that has just gone.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",
    # The driver watches for drains itself, which saves a process at each start.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}
# Each call through Ray takes milliseconds from the ranks' cores, so heartbeats are batched for this long.
_BATCH_S = 0.6
_POLL_RAY_EVERY_S = 0.1
# Time for the driver to replace an agent that has died, before the node's segments are removed.
_LINGER_S = 15


class RayLauncher(NodeLauncher):
    """Ray is imported by `request`, so that bad input is found without it."""

    def __init__(self, config: Config[Any, Any]) -> None:
        super().__init__(config)
        # A tensor-parallel group must find its devices on one node.
        self.excludes_whole_nodes = config.engine.tensor_parallel > 1
        self._cleanup = ExitStack()
        self._devices: RayDevices | None = None
        self._is_embedded = False
        self._preloaded: set[str] = set()
        self._polled_at = 0.0
        # On an embedded cluster the driver owns the node process, whose imports are done while Ray starts.
        self._prestarted: dict[str, RankSpawner] = {}
        if will_embed(config.cluster):
            device = "cpu" if config.cluster.device == "auto" else config.cluster.device
            self._prestarted[device] = start_spawner(config, device)

    def request(self) -> None:
        if self._devices:
            return
        from raynpu.cluster.ray.agent import forwarded_environment
        from raynpu.cluster.ray.connection import connection
        from raynpu.cluster.ray.devices import RayDevices

        config, self._forwarded = self.config, forwarded_environment()
        self._is_embedded = self._cleanup.enter_context(connection(config.cluster, config.engine.replica_workers))
        self._least_batch_s = 0 if self._is_embedded else _BATCH_S
        # Each check takes milliseconds from the ranks' cores, and one machine loses no node.
        checks = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "2" if self._is_embedded else "0.5"}
        self._cleanup.enter_context(scoped_environment(_TRAIN_DEFAULTS | checks | dict(os.environ)))
        self._devices = RayDevices(config, may_autoscale=not self._is_embedded)
        self._cleanup.callback(self._devices.close)
        self._devices.arrange(self.excluded)

    def arrange(self) -> list[RankInfo] | None:
        assert self._devices is not None
        device = self._devices.demand.device
        if (placed := self._devices.arrange(self.excluded)) is None:
            return None
        nodes = {worker.node for worker in placed}
        if self._is_embedded:
            for name in nodes - self._nodes.keys():
                if device in self._prestarted:
                    spawner = self._prestarted.pop(device)
                else:
                    spawner = start_spawner(self.config, device)
                self._open(name, spawner, None)
            self._close_prestarted()
        else:
            nodes = self._open_agents(nodes, device)
        return rank_infos(placed, device) if nodes <= self.holders.keys() else None

    def poll(self, timeout_s: float) -> list[Report]:
        import ray

        reports = super().poll(min(timeout_s, _POLL_RAY_EVERY_S))
        if self._devices and (not timeout_s or time.monotonic() - self._polled_at >= _POLL_RAY_EVERY_S):
            self._polled_at = time.monotonic()
            try:
                change = self._devices.poll()
            except ray.exceptions.RayError as error:
                raise RunFailed(f"The connection to the Ray cluster was lost: {error}") from None
            if change:
                self.change = change
        return reports

    def can_do_without(self, places: Collection[Place]) -> bool:
        return self._devices is not None and self._devices.can_do_without(places)

    def shortage(self) -> str | None:
        return self._devices.shortage() if self._devices else None

    def close(self, status: int) -> None:
        with self._cleanup:
            super().close(status)
            self._close_prestarted()

    def _open_agents(self, with_ranks: set[str], device: str) -> set[str]:
        """Returns the nodes that the next attempt needs."""
        import ray

        from raynpu.cluster.ray.agent import AgentConnection
        from raynpu.cluster.ray.connection import live_nodes, name_of

        live = {name_of(node): node for node in live_nodes()}
        self._backup_node = None
        if len(with_ranks) == 1 and self.config.recovery.snapshot_every:
            own_id = ray.get_runtime_context().get_node_id()
            self._backup_node = next((name for name, node in live.items() if node["NodeID"] == own_id), None)
        needed = set(with_ranks)
        if self._backup_node:
            needed.add(self._backup_node)
        for name in (needed & live.keys()) - self._nodes.keys():
            agent = AgentConnection(live[name]["NodeID"], device, self._forwarded)
            self._open(name, agent, live[name]["NodeManagerAddress"], _LINGER_S)
            self._preloaded.discard(name)
        for name in (with_ranks & self._nodes.keys()) - self._preloaded:
            self._preloaded.add(name)
            self.send(Preload(device=device, modules=node_modules(self.config, device)), [name])
        return needed

    def _close_prestarted(self) -> None:
        while self._prestarted:
            self._prestarted.popitem()[1].close()
