"""Ranks on a fixed set of devices, of which those beyond the run's need are spares."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from raynpu.cluster.node_launcher import NodeConnection, NodeLauncher
from raynpu.cluster.placement import WorkerPlacement, rank_infos
from raynpu.config.schema import Config
from raynpu.distributed.rank_info import Place, RankInfo


class PoolLauncher(NodeLauncher):
    def __init__(
        self,
        config: Config[Any, Any],
        device: str,
        pool: list[WorkerPlacement],
        connect: Callable[[str], NodeConnection],
    ) -> None:
        """`connect` opens a connection to the node of that name, at first and after each lost connection."""
        super().__init__(config)
        self._device, self._pool, self._connect = device, pool, connect
        self._spans_nodes = len({placed.node for placed in pool}) > 1

    def arrange(self) -> list[RankInfo] | None:
        chosen = self._choose(self.excluded)
        assert chosen is not None
        for placed in chosen:
            if placed.node not in self._nodes:
                self._open(placed.node, self._connect(placed.node), placed.address if self._spans_nodes else None)
        if not all(placed.node in self.holders for placed in chosen):
            return None
        return rank_infos(chosen, self._device)

    def can_do_without(self, places: Collection[Place]) -> bool:
        return self._choose(places) is not None

    def _choose(self, excluded: Collection[Place]) -> list[WorkerPlacement] | None:
        usable = [placed for placed in self._pool if not any(place.covers(placed.place) for place in excluded)]
        wanted = self.config.cluster.worker_range
        workers = wanted[0] if wanted else self.config.useful_workers(len(usable))
        return usable[:workers] if workers <= len(usable) else None
