"""From where Ray put the workers to ranks and device indices."""

import math
from dataclasses import dataclass
from itertools import groupby

from raynpu.accelerators.kinds import KINDS
from raynpu.cluster.nodes import node_name
from raynpu.distributed.seat import Seat
from raynpu.errors import InputError


@dataclass(frozen=True)
class Placed:
    node_id: str
    host_name: str
    address: str
    cores: int
    device_id: str | None


def seats_for(workers: list[Placed], device: str) -> list[Seat]:
    """One seat for each worker, in the workers' order.

    Ray shows each NPU worker only its own device, so all would be `npu:0` while DeepSpeed binds LOCAL_RANK. Here the
    workers of a node see the same devices, in the ascending order that torch_npu requires, and ranks follow that order.
    """
    nodes: dict[str, list[int]] = {}
    for index, worker in enumerate(workers):
        nodes.setdefault(worker.node_id, []).append(index)
    seats: dict[int, Seat] = {}
    for node_rank, indices in enumerate(nodes.values()):
        indices.sort(key=lambda index: _numerically(workers[index].device_id or ""))
        variable = KINDS[device].visible_devices
        mask = {variable: ",".join(str(workers[index].device_id) for index in indices)} if variable else {}
        for local_rank, index in enumerate(indices):
            worker = workers[index]
            seats[index] = Seat(
                rank=len(seats),
                size=len(workers),
                local_rank=local_rank,
                local_size=len(indices),
                node=node_name(worker.host_name, worker.node_id),
                node_rank=node_rank,
                address=worker.address,
                device=device,
                cores=worker.cores,
                device_id=worker.device_id,
                environment=mask,
            )
    return [seats[index] for index in range(len(workers))]


def check_tensor_groups(seats: list[Seat], degree: int) -> None:
    """Neighbouring ranks form a group. They talk in every layer, which is too often to cross a network."""
    runs = [len(list(ranks)) for _, ranks in groupby(seats, lambda seat: seat.node_rank)]
    if (common := math.gcd(*runs)) % degree:
        allowed = ", ".join(str(n) for n in range(1, common + 1) if common % n == 0)
        raise InputError(
            f"engine.tensor_parallel={degree} needs each group on one node, and the nodes hold "
            f"{', '.join(map(str, runs[:16]))}{', ...' if len(runs) > 16 else ''} ranks in a row.\n"
            f"That placement allows {allowed}. Otherwise free whole nodes, or change cluster.workers."
        )


def _numerically(device_id: str) -> tuple[int, str]:
    """GPUs may be named by UUID."""
    return int(device_id) if device_id.isdigit() else -1, device_id
