"""What a job asks of a Ray cluster, and what the cluster can supply."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import ray

from raynpu.accelerators.kinds import KINDS
from raynpu.cluster.ray import private
from raynpu.cluster.ray.connection import live_nodes, name_of
from raynpu.config.schema import Config
from raynpu.distributed.rank_info import Place
from raynpu.errors import InputError
from raynpu.tracking.console import Console


@dataclass(frozen=True)
class Demand:
    device: str
    least: int
    most: int

    @property
    def resource(self) -> str:
        return KINDS[self.device].resource

    def supply(self, excluded: Collection[Place]) -> int:
        """The devices on live nodes, free or not."""
        total = 0
        for node in live_nodes():
            own = [place for place in excluded if place.node == name_of(node)]
            if all(place.device_id is not None for place in own):
                total += int(node["Resources"].get(self.resource, 0)) - len(own)
        return total

    def shortage(self, excluded: Collection[Place]) -> str | None:
        total = self.supply(())
        # The job holds its excluded devices, so Ray counts those as taken, and an excluded node's as free.
        on_excluded_nodes = total - self.supply([place for place in excluded if place.device_id is None])
        free = max(int(ray.available_resources().get(self.resource, 0)) - on_excluded_nodes, 0)
        need = f"The job needs {self.least} {self.resource}; the cluster has {total}, of which {free} are free"
        left_out = f", and {total - self.supply(excluded)} excluded" if excluded else ""
        return f"{need}{left_out}." if free < self.least else None


def selector_without(excluded: Collection[Place]) -> dict[str, str] | None:
    """The label selector that keeps workers off the excluded nodes."""
    ids = [node["NodeID"] for node in live_nodes() if Place(name_of(node)) in excluded]
    return {"ray.io/node-id": f"!in({','.join(ids)})"} if ids else None


def demand_of(config: Config[Any, Any], may_autoscale: bool) -> Demand:
    """Read from the cluster's resources, since the driver's node may have no device."""
    cluster, present = config.cluster, ray.cluster_resources()
    device: str = cluster.device
    if device == "auto":
        device = next((name for name, kind in KINDS.items() if present.get(kind.resource)), "cpu")
        if device == "cpu" and may_autoscale and private.has_autoscaler(wait_s=0):
            Console().warn("No NPU or GPU is up, so CPUs are used. Name cluster.device to have the autoscaler add one.")
    resource = KINDS[device].resource
    workers = config.useful_workers(_auto_workers(device))
    least, most = cluster.worker_range or (workers, workers)
    supply = present.get(resource, 0)
    if least > supply and not (may_autoscale and private.has_autoscaler(wait_s=12)):
        hint = "Lower cluster.workers, or add nodes." if supply else "`raynpu doctor` checks the nodes."
        raise InputError(f"The job needs {least} {resource}, and the cluster has {supply:g} and no autoscaler. {hint}")
    return Demand(device, least, most)


def _auto_workers(device: str) -> int:
    if device == "cpu":
        return max(sum(min(int(node["Resources"].get("CPU", 0)), 2) for node in live_nodes()), 1)
    resource = KINDS[device].resource
    return int(ray.available_resources().get(resource, 0)) or int(ray.cluster_resources().get(resource, 1))
