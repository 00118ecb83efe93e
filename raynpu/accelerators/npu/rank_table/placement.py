"""Builds a rank table from the nodes, or aligns an existing table with where the workers really run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from raynpu.accelerators.npu.hccn import HccnDevice
from raynpu.accelerators.npu.rank_table.table import GROUP_LIST, Device, RankTable, Server, SuperPod
from raynpu.errors import InputError

_ADDRESS_FIELDS = ("host_ip", "container_ip", "host_nic_ip")
_THIS_MACHINE = ("127.0.0.1", "localhost")


@dataclass(frozen=True)
class NodeFacts:
    """What `build` needs to know about one node."""

    address: str
    logical_ids: Sequence[int]  # of the chips in use
    physical_ids: Mapping[int, int]  # by logical id
    hccn: Sequence[HccnDevice] = ()  # a single-node table needs none


class Slot(NamedTuple):
    """The node and device on which one rank runs."""

    address: str
    hostname: str
    device_id: int  # physical


def build(nodes: Sequence[NodeFacts]) -> RankTable:
    """Returns a version 1.0 table, ranked by the order of `nodes` and then by logical id. Raises InputError.

    Version 1.2 needs super-pod ids, which hccn.conf does not hold.
    """
    ranks = count()
    servers = []
    for node in nodes:
        if unknown := sorted(set(node.logical_ids) - node.physical_ids.keys()):
            raise InputError(
                f"Node {node.address} has no NPU with logical id {unknown[0]}; it has {sorted(node.physical_ids)}."
            )
        addresses = {device.physical_id: device.address for device in node.hccn}
        physical = [node.physical_ids[logical] for logical in sorted(node.logical_ids)]
        servers.append(Server(node.address, tuple(Device(chip, next(ranks), addresses.get(chip)) for chip in physical)))
    return RankTable(tuple(servers)).validated("Cannot make a rank table from the nodes' hccn.conf files")


def align(table: RankTable, slots: Sequence[tuple[str, str, int]]) -> RankTable:
    """Returns the table cut down to `slots`, and renumbered so that rank r is `slots[r]`. Raises InputError."""
    placed: dict[str, list[Device]] = {}
    one_node = len({address for address, _, _ in slots}) == 1
    for rank, slot in enumerate(slots):
        server, device = _locate(table, rank, Slot(*slot), one_node)
        placed.setdefault(server.server_id, []).append(replace(device, rank_id=rank))
    by_id = {server.server_id: server for server in table.servers}
    pod_of = {name: pod.super_pod_id for pod in table.super_pods for name in pod.server_ids}
    pods: dict[str, list[str]] = {}
    for name in placed:
        if name in pod_of:
            pods.setdefault(pod_of[name], []).append(name)
    return RankTable(
        servers=tuple(replace(by_id[name], devices=tuple(devices)) for name, devices in placed.items()),
        version="1.0" if table.version == GROUP_LIST else table.version,
        status=table.status,
        super_pods=tuple(SuperPod(pod_id, tuple(names)) for pod_id, names in pods.items()),
    ).validated("The rank table cannot describe the workers as they were placed")


def _locate(table: RankTable, rank: int, slot: Slot, one_node: bool) -> tuple[Server, Device]:
    where = f"Rank {rank} runs on node {slot.address} ({slot.hostname}), physical device {slot.device_id}"
    servers = _servers_at(table, slot)
    if not servers and one_node and len(table.servers) == 1 and table.servers[0].server_id in _THIS_MACHINE:
        servers = [table.servers[0]]
    if not servers:
        known = ", ".join(server.server_id for server in table.servers[:8]) + (", ..." if table.servers[8:] else "")
        raise InputError(
            f"{where}, but the rank table has no such server; it has {known}.\n"
            "Use the node's address or host name as its server_id, or write a table with `raynpu rank-table`."
        )
    for server in servers:
        for device in server.devices:
            if device.device_id == slot.device_id:
                return server, device
    listed = [device.device_id for server in servers for device in server.devices]
    raise InputError(
        f"{where}, but the rank table lists only devices {listed} there.\n"
        "Add the device, or write a table with `raynpu rank-table`."
    )


def _servers_at(table: RankTable, slot: Slot) -> list[Server]:
    """Returns the servers that match the slot's address or, if there are none, its host name."""
    names = (slot.hostname.lower(), slot.hostname.lower().partition(".")[0])
    # The address comes first, since host names are often the same in every container.
    by_address = [
        server
        for server in table.servers
        if slot.address in (server.server_id, *(server.extra.get(key) for key in _ADDRESS_FIELDS))
    ]
    if by_address:
        return by_address
    return [server for server in table.servers if server.server_id.lower() in names]
