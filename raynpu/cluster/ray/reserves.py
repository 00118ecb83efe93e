"""Devices that a job takes from Ray beside its workers': those it could grow onto, and those it must not use."""

from __future__ import annotations

import time
import uuid
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raynpu.cluster.ray.connection import live_nodes, name_of
from raynpu.cluster.ray.demand import Demand, selector_without
from raynpu.distributed.rank_info import Place

_TAKE_TIMEOUT_S = 30


class Reserves:
    """Placement groups. A pending one asks the autoscaler for a node, and a granted one proves a device free."""

    def __init__(self, demand: Demand) -> None:
        self._resource = demand.resource
        self._groups: list[Any] = []

    @property
    def asked(self) -> int:
        return sum(group.bundle_count for group in self._groups)

    def ask(self, devices: int, group_size: int, excluded: Collection[Place]) -> None:
        """Request more devices, in placement groups of `group_size`. Each is granted whole or not at all."""
        selector = selector_without(excluded)
        for _ in range(devices // group_size):
            group = ray.util.placement_group(
                [{self._resource: 1}] * group_size,
                name=f"raynpu-reserve-{uuid.uuid4().hex}",
                bundle_label_selector=[selector] * group_size if selector else None,
            )
            self._groups.append(group)

    def granted(self) -> int:
        table = ray.util.placement_group_table() if self._groups else {}
        return sum(group.bundle_count for group in self._groups if table[group.id.hex()]["state"] == "CREATED")

    def release(self) -> None:
        with suppress(ray.exceptions.RayError):
            while self._groups:
                ray.util.remove_placement_group(self._groups.pop())


class Quarantine:
    """Ray cannot be told to avoid one device of a node. An idle actor takes it, which keeps other jobs off too."""

    def __init__(self, demand: Demand) -> None:
        self._resource = demand.resource
        self._holders: dict[Place, Any] = {}

    def hold(self, excluded: Collection[Place]) -> None:
        """Call this while the job has no workers."""
        for place in self._holders.keys() - set(excluded):
            ray.kill(self._holders.pop(place))
        for node in live_nodes():
            wanted = {place for place in excluded if place.node == name_of(node)} - self._holders.keys()
            if wanted and Place(name_of(node)) not in excluded:
                self._take(node, wanted)

    def release(self) -> None:
        with suppress(ray.exceptions.RayError):
            self.hold(())

    def _take(self, node: dict[str, Any], wanted: set[Place]) -> None:
        """An actor cannot ask for a device by its id, so every free one is taken, and the good ones are released."""
        amount: dict[str, Any] = {"num_gpus": 1} if self._resource == "GPU" else {"resources": {self._resource: 1}}
        on_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        holder = ray.remote(_DeviceHolder).options(num_cpus=0, scheduling_strategy=on_node, **amount)
        actors: list[Any] = [holder.remote() for _ in range(int(node["Resources"].get(self._resource, 0)))]
        asked = {actor.device_id.remote(self._resource): actor for actor in actors}
        deadline = time.monotonic() + _TAKE_TIMEOUT_S
        while wanted and asked:
            ready, _ = ray.wait(list(asked), timeout=max(deadline - time.monotonic(), 0))
            if not ready:
                break
            actor = asked.pop(ready[0])
            with suppress(ray.exceptions.RayError):
                if (place := Place(name_of(node), ray.get(ready[0]))) in wanted:
                    wanted.remove(place)
                    self._holders[place] = actor
        kept = {id(actor) for actor in self._holders.values()}
        for actor in actors:
            if id(actor) not in kept:
                ray.kill(actor)


class _DeviceHolder:
    def device_id(self, resource: str) -> str:
        return str(ray.get_runtime_context().get_accelerator_ids()[resource][0])
