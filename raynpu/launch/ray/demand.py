"""What a job asks of a Ray cluster, and what the cluster can supply."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection

from raynpu.accelerators.kinds import KINDS
from raynpu.config.schema import Config
from raynpu.distributed.rank_info import Place
from raynpu.errors import InputError
from raynpu.launch.ray import private
from raynpu.launch.ray.connection import NODE_ID, RayNode, live_nodes, ray_node_name
from raynpu.tracking.console import Console


class Demand:
    """A job's kind of device, resources per worker and range of workers, from `least` to `most`.

    These are read from the cluster's resources, since the driver's node may have no device.
    """

    def __init__(self, config: Config, may_autoscale: bool) -> None:
        cluster = config.cluster
        self._labels = cluster.labels
        self._may_autoscale = may_autoscale
        # This many consecutive workers must share a node.
        self.tensor_parallel = config.engine.tensor_parallel
        self.device: str = self._best_device() if cluster.device == "auto" else cluster.device
        self.resource = KINDS[self.device].resource
        self.per_worker = {self.resource: 1.0} | cluster.resources
        # The one kind of chip that the job takes, once a node with chips has been seen.
        self._kind: str | None = None
        self.least = cluster.worker_range[0] if cluster.worker_range else 1
        workers = config.useful_workers(self._auto_workers())
        self.least, self.most = cluster.worker_range or (workers, workers)
        if self.least > self.supply(()) and not self.can_autoscale(wait_s=12):
            hint = "Lower cluster.workers, or add nodes." if self.supply(()) else "`raynpu doctor` checks the nodes."
            raise InputError(f"{self._need()}, and the cluster has {self.supply(())} and no autoscaler. {hint}")

    def can_autoscale(self, wait_s: float = 0) -> bool:
        return self._may_autoscale and private.has_autoscaler(wait_s)

    def nodes(self, excluded: Collection[Place]) -> list[RayNode]:
        """Returns the live nodes that the workers may be placed on."""
        nodes = [node for node in self._labelled_nodes() if node["Resources"].get(self.resource)]
        if self._kind is None and nodes and self.device != "cpu":
            self._kind = self._best_kind(nodes)
        return [
            node
            for node in nodes
            if self._kind in (None, _kind_of(node)) and Place(ray_node_name(node)) not in excluded
        ]

    def supply(self, excluded: Collection[Place]) -> int:
        """Returns how many workers the live nodes could hold if nothing else ran."""
        set_aside = Counter(place.node for place in excluded)
        return sum(self._workers_in(node["Resources"], set_aside[ray_node_name(node)]) for node in self.nodes(excluded))

    def selector(self, excluded: Collection[Place]) -> dict[str, str]:
        """Returns Ray's label selector for the workers.

        It names the nodes to avoid rather than those to take, so that the autoscaler's new nodes qualify.
        """
        usable = {node["NodeID"] for node in self.nodes(excluded)}
        if NODE_ID in self._labels:
            return self._labels | {NODE_ID: f"in({','.join(sorted(usable)) or 'none'})"}
        others = {node["NodeID"] for node in self._labelled_nodes() if node["Resources"].get(self.resource)} - usable
        return self._labels | ({NODE_ID: f"!in({','.join(sorted(others))})"} if others else {})

    def shortage(self, excluded: Collection[Place], least: int) -> str | None:
        """Describes the shortage if fewer than `least` workers have free devices, and otherwise returns None."""
        # The job holds its excluded devices, so Ray counts those as taken.
        total = self.supply(())
        free = self._free(self.nodes(excluded))
        left_out = f", and {total - self.supply(excluded)} excluded" if excluded else ""
        text = f"{self._need(least)}; the cluster has {total}, of which {free} are free{left_out}."
        return text if free < least else None

    def _need(self, least: int | None = None) -> str:
        more = {name: amount for name, amount in self.per_worker.items() if (name, amount) != (self.resource, 1)}
        terms = [
            self._kind and f"of the kind {self._kind}",
            self._labels and f"on nodes with cluster.labels={self._labels}",
            more and f"each with cluster.resources={more}",
            self.tensor_parallel > 1 and f"in groups of engine.tensor_parallel={self.tensor_parallel} on one node",
        ]
        return " ".join([f"The job needs {least or self.least} {self.resource}", *map(str, filter(None, terms))])

    def _workers_in(self, resources: dict[str, float], devices_set_aside: int = 0) -> int:
        """Returns how many workers fit into one node's resources, in whole tensor-parallel groups."""
        usable = resources | {self.resource: max(resources.get(self.resource, 0) - devices_set_aside, 0)}
        # Ray counts in ten-thousandths.
        workers = min(round(usable.get(name, 0) * 1e4) // max(round(n * 1e4), 1) for name, n in self.per_worker.items())
        return workers - workers % self.tensor_parallel

    def _free(self, nodes: list[RayNode]) -> int:
        free = private.free_resources()
        return sum(self._workers_in(free.get(node["NodeID"], {})) for node in nodes)

    def _labelled_nodes(self) -> list[RayNode]:
        wanted = self._labels.items()
        return [node for node in live_nodes() if all(_matches(node["Labels"].get(key), rule) for key, rule in wanted)]

    def _best_device(self) -> str:
        present = {resource for node in self._labelled_nodes() for resource in node["Resources"]}
        device = next((name for name, kind in KINDS.items() if kind.resource in present), "cpu")
        if device == "cpu" and self.can_autoscale():
            Console().warn("No NPU or GPU is up, so CPUs are used. Name cluster.device to have the autoscaler add one.")
        return device

    def _best_kind(self, nodes: list[RayNode]) -> str:
        """Returns the kind of chip with the most free devices, preferring kinds that the cluster has enough of."""

        def rank(kind: str) -> tuple[bool, int, int]:
            alike = [node for node in nodes if _kind_of(node) == kind]
            total = sum(self._workers_in(node["Resources"]) for node in alike)
            return total >= self.least, self._free(alike), total

        return max(sorted(set(map(_kind_of, nodes))), key=rank)

    def _auto_workers(self) -> int:
        nodes = self.nodes(())
        if self.device == "cpu":
            return sum(min(self._workers_in(node["Resources"]), max(2, self.tensor_parallel)) for node in nodes)
        return self._free(nodes) or self.supply(())


def _kind_of(node: RayNode) -> str:
    """Returns a node's kind of chip: the label that Ray reads from the chips, or a resource declared under KubeRay."""
    declared = (name.partition(":")[2] for name in node["Resources"] if name.startswith("accelerator_type:"))
    return str(node["Labels"].get("ray.io/accelerator-type") or next(declared, ""))


def _matches(value: str | None, rule: str) -> bool:
    """Returns whether a label's value satisfies one of Ray's rules: `a`, `!a`, `in(a,b)` or `!in(a,b)`."""
    listed = re.fullmatch(r"!?in\((.*)\)", rule)
    values = [each.strip() for each in listed[1].split(",")] if listed else [rule.removeprefix("!")]
    return (value in values) != rule.startswith("!")
