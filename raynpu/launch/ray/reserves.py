"""Holds devices that run no worker: those that the job could grow onto, and those that it must not use."""

from __future__ import annotations

import time
import uuid
from collections.abc import Collection
from contextlib import suppress

import ray
from ray.actor import ActorHandle
from ray.util.placement_group import PlacementGroup

from raynpu.distributed.rank_info import Place
from raynpu.launch.ray import private
from raynpu.launch.ray.connection import NODE_ID, RayNode, live_nodes, ray_node_name
from raynpu.launch.ray.demand import Demand

_TAKE_TIMEOUT_S = 30
_COUNT_LAG_S = 0.5


class Reservations:
    """Reservations devices as placement groups.

    A pending group asks the autoscaler for a node, and a granted one proves that its devices are free.
    """

    def __init__(self, demand: Demand) -> None:
        self._demand = demand
        self._groups: list[PlacementGroup] = []

    @property
    def asked(self) -> int:
        """The number of workers that room has been requested for."""
        return int(sum(group.bundle_count for group in self._groups)) * self._demand.tensor_parallel

    def ask(self, workers: int, group_size: int, excluded: Collection[Place]) -> None:
        """Requests room for more workers, in placement groups of `group_size`. Each is granted whole or not at all."""
        demand = self._demand
        selector = self._demand.selector(excluded)
        bundle = {name: amount * demand.tensor_parallel for name, amount in demand.per_worker.items()}
        bundles = group_size // demand.tensor_parallel
        for _ in range(workers // group_size):
            name = f"raynpu-reserve-{uuid.uuid4().hex}"
            selectors = [selector] * bundles if selector else None
            self._groups.append(
                ray.util.placement_group([bundle] * bundles, name=name, bundle_label_selector=selectors)
            )

    def granted(self) -> list[str]:
        """Returns a node id for each worker whose room has been granted."""
        table = ray.util.placement_group_table() if self._groups else {}
        created = [table[group.id.hex()] for group in self._groups if table[group.id.hex()]["state"] == "CREATED"]
        nodes = [node for group in created for node in group["bundles_to_node_id"].values()]
        return [node for node in nodes for _ in range(self._demand.tensor_parallel)]

    def release(self) -> None:
        with suppress(ray.exceptions.RayError):
            while self._groups:
                ray.util.remove_placement_group(self._groups.pop())


class Quarantine:
    """Occupies each excluded device with an idle actor, which also keeps other jobs off it.

    Ray cannot be told to avoid one device of a node.
    """

    def __init__(self, demand: Demand) -> None:
        self._resource = demand.resource
        self._holders: dict[Place, ActorHandle] = {}

    def hold(self, excluded: Collection[Place]) -> None:
        """Occupies the excluded devices, and releases all others. Call this while the job has no workers."""
        for place in self._holders.keys() - set(excluded):
            ray.kill(self._holders.pop(place))
        for node in live_nodes() if excluded else ():
            wanted = {place for place in excluded if place.node == ray_node_name(node)} - self._holders.keys()
            if wanted and Place(ray_node_name(node)) not in excluded:
                self._take(node, wanted)

    def release(self) -> None:
        with suppress(ray.exceptions.RayError):
            self.hold(())

    def _take(self, node: RayNode, wanted: set[Place]) -> None:
        """Occupies the `wanted` devices of a node.

        An actor cannot ask for a device by its id, so every free device is taken, and the good ones are released.
        """
        amount = {"num_gpus": 1} if self._resource == "GPU" else {"resources": {self._resource: 1}}
        holder = ray.remote(_DeviceHolder).options(num_cpus=0, label_selector={NODE_ID: node["NodeID"]}, **amount)
        # Ray's count lags behind the end of the workers. Should that hide the device, the next workers show it.
        time.sleep(_COUNT_LAG_S)
        free = int(private.free_resources().get(node["NodeID"], {}).get(self._resource, 0))
        actors: list[ActorHandle] = [holder.remote() for _ in range(free)]
        asked = {actor.device_id.remote(self._resource): actor for actor in actors}
        deadline = time.monotonic() + _TAKE_TIMEOUT_S
        while wanted and asked:
            ready, _ = ray.wait(list(asked), timeout=max(deadline - time.monotonic(), 0))
            if not ready:
                break
            actor = asked.pop(ready[0])
            with suppress(ray.exceptions.RayError):
                if (place := Place(ray_node_name(node), ray.get(ready[0]))) in wanted:
                    wanted.remove(place)
                    self._holders[place] = actor
        kept = {id(actor) for actor in self._holders.values()}
        for actor in actors:
            if id(actor) not in kept:
                ray.kill(actor)


class _DeviceHolder:
    def device_id(self, resource: str) -> str:
        return str(ray.get_runtime_context().get_accelerator_ids()[resource][0])
