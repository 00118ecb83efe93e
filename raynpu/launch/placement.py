"""Assigns ranks and device indices to workers, by where they have been placed."""

import math
from dataclasses import dataclass
from itertools import groupby

from raynpu.accelerators.kinds import KINDS
from raynpu.distributed.rank_info import Place, RankInfo
from raynpu.errors import InputError


@dataclass(frozen=True)
class WorkerPlacement:
    """The node and the device of one worker. `cores` is shared among the job's workers on that node."""

    node: str
    address: str
    cores: int
    device_id: str | None

    @property
    def place(self) -> Place:
        return Place(self.node, self.device_id)


def rank_infos(workers: list[WorkerPlacement], device: str) -> list[RankInfo]:
    """Returns a `RankInfo` for each worker, in rank order.

    Ray shows each NPU worker only its own device, so all would be `npu:0` while DeepSpeed binds LOCAL_RANK. Here the
    workers of a node see the same devices, in the ascending order that torch_npu requires, and ranks follow that order.
    """
    nodes: dict[str, list[WorkerPlacement]] = {}
    for worker in workers:
        nodes.setdefault(worker.node, []).append(worker)
    ranks: list[RankInfo] = []
    for node_rank, own in enumerate(nodes.values()):
        own.sort(key=lambda worker: _device_sort_key(worker.device_id or ""))
        variable = KINDS[device].visible_devices
        mask = {variable: ",".join(str(worker.device_id) for worker in own)} if variable else {}
        for local_rank, worker in enumerate(own):
            info = RankInfo(
                rank=len(ranks),
                size=len(workers),
                local_rank=local_rank,
                local_size=len(own),
                node=worker.node,
                node_rank=node_rank,
                address=worker.address,
                device=device,
                cores=worker.cores,
                device_id=worker.device_id,
                environment=mask,
            )
            ranks.append(info)
    return ranks


def node_name(host_name: str, node_id: str) -> str:
    """Returns the host name with a part of the node's id, since several Ray nodes can share a host name."""
    # The ids from Ray's `fake_multinode` provider differ only at the end.
    short_id = node_id[-8:] if node_id.startswith("ffffffff") else node_id[:8]
    return f"{host_name}/{short_id}"


def check_tensor_groups(ranks: list[RankInfo], degree: int) -> None:
    """Raises InputError unless each tensor-parallel group of `degree` consecutive ranks is on one node.

    Such a group communicates in every layer, which is too often to cross a network.
    """
    runs = [len(list(own)) for _, own in groupby(ranks, lambda info: info.node_rank)]
    if (common := math.gcd(*runs)) % degree:
        allowed = ", ".join(str(n) for n in range(1, common + 1) if common % n == 0)
        raise InputError(
            f"engine.tensor_parallel={degree} needs each group on one node, and the nodes hold "
            f"{', '.join(map(str, runs[:16]))}{', ...' if len(runs) > 16 else ''} ranks in a row.\n"
            f"That placement allows {allowed}. Otherwise free whole nodes, or change cluster.workers."
        )


def _device_sort_key(device_id: str) -> tuple[int, str]:
    """Sorts device ids by number, or as text where they are the UUIDs of GPUs."""
    number = int(device_id) if device_id.isdigit() else -1
    return number, device_id
