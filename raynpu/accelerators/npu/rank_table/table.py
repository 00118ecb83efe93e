"""A rank table in memory, and the rules that HCCL requires of it."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import TypeVar

from raynpu.accelerators.npu.addresses import is_address
from raynpu.errors import InputError

GROUP_LIST = "group_list"  # stands for the version of the older form, which has none
_MAX_SERVER_ID = 64
_DEFECTS_SHOWN = 8

T = TypeVar("T")


@dataclass(frozen=True)
class Device:
    """One chip of a rank table. An id is None only in a defective table.

    `extra` keeps the entry's other fields, such as `super_device_id`.
    """

    device_id: int | None  # physical
    rank_id: int | None
    device_ip: str | None = None
    extra: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Server:
    """One node of a rank table. `extra` keeps the entry's other fields, such as `host_ip`."""

    server_id: str
    devices: tuple[Device, ...]
    extra: Mapping[str, object] = field(default_factory=dict)

    @property
    def ranks(self) -> list[int]:
        return [device.rank_id for device in self.devices if device.rank_id is not None]


@dataclass(frozen=True)
class SuperPod:
    super_pod_id: str
    server_ids: tuple[str, ...]


@dataclass(frozen=True)
class RankTable:
    """The table that tells HCCL each rank's server, device and address. It may be invalid; see `defects`."""

    servers: tuple[Server, ...]
    version: str = "1.0"
    status: str = "completed"
    super_pods: tuple[SuperPod, ...] = ()
    file_defects: tuple[str, ...] = ()  # defects that only the file shows, such as a wrong count

    def defects(self) -> list[str]:
        """Returns one line for each reason why HCCL cannot use the table."""
        rules = (_header_defects, _server_defects, _rank_defects, _address_defects, _super_pod_defects)
        return [*self.file_defects, *(defect for rule in rules for defect in rule(self))]

    def validated(self, problem: str = "HCCL cannot use this rank table") -> "RankTable":
        """Returns the table if it has no defects. Otherwise raises an InputError that lists them under `problem`."""
        if not (defects := self.defects()):
            return self
        if len(defects) > _DEFECTS_SHOWN:
            defects[_DEFECTS_SHOWN:] = [f"and {len(defects) - _DEFECTS_SHOWN} more"]
        raise InputError("\n  ".join([f"{problem}:", *defects]))

    def to_json(self) -> str:
        """Returns the text for `RANK_TABLE_FILE`, with numbers in quotes. The `group_list` form becomes version 1.0."""
        document: dict[str, object] = {
            "status": self.status,
            "version": "1.0" if self.version == GROUP_LIST else self.version,
            "server_count": str(len(self.servers)),
            "server_list": [
                {"server_id": server.server_id, **server.extra, "device": [_device_json(d) for d in server.devices]}
                for server in self.servers
            ],
        }
        if self.super_pods:
            document["super_pod_list"] = [
                {"super_pod_id": pod.super_pod_id, "server_list": [{"server_id": name} for name in pod.server_ids]}
                for pod in self.super_pods
            ]
        return json.dumps(document, indent=2) + "\n"


def _device_json(device: Device) -> dict[str, object]:
    fields = {"device_id": device.device_id, "device_ip": device.device_ip, "rank_id": device.rank_id}
    return {key: str(value) for key, value in fields.items() if value is not None} | dict(device.extra)


def _header_defects(table: RankTable) -> Iterator[str]:
    if table.status != "completed":
        yield f"status is {table.status!r}, not 'completed'"
    if table.version not in ("1.0", "1.2", GROUP_LIST):
        yield f"version is {table.version!r}, not '1.0' or '1.2'"
    if not table.servers:
        yield "the table lists no servers"


def _server_defects(table: RankTable) -> Iterator[str]:
    for name in _repeated(server.server_id for server in table.servers):
        yield f"duplicate server_id {name!r}"
    for server in table.servers:
        if not 0 < len(server.server_id) <= _MAX_SERVER_ID:
            yield f"server_id {server.server_id!r} must have 1 to {_MAX_SERVER_ID} characters"
        if not server.devices:
            yield f"server {server.server_id!r} lists no devices"
        for device_id in _repeated(device.device_id for device in server.devices):
            yield f"duplicate device_id {device_id} on server {server.server_id!r}"


def _rank_defects(table: RankTable) -> Iterator[str]:
    ranks = [rank for server in table.servers for rank in server.ranks]
    duplicates = _repeated(ranks)
    for rank in duplicates:
        yield f"duplicate rank_id {rank}"
    for below, above in pairwise([-1, *sorted(set(ranks))]):
        if above - below > 1:
            missing = f"{below + 1} is" if above - below == 2 else f"{below + 1} to {above - 1} are"
            yield f"gap in the ranks: rank_id {missing} missing"
    if not duplicates:
        for name in _interleaved((server.server_id, server.ranks) for server in table.servers):
            yield f"the ranks of server {name!r} are interleaved with another server's; they must be consecutive"


def _address_defects(table: RankTable) -> Iterator[str]:
    for server in table.servers:
        yield from _malformed(f"server {server.server_id!r}", server.extra)
        for device in server.devices:
            where = f"device {device.device_id} of server {server.server_id!r}"
            if device.device_ip is None and len(table.servers) > 1:
                yield f"device_ip is missing for {where}; a table that spans hosts needs it (see /etc/hccn.conf)"
            yield from _malformed(where, {"device_ip": device.device_ip, **device.extra})
    for address in _repeated(device.device_ip for server in table.servers for device in server.devices):
        if is_address(address):
            yield f"duplicate device_ip {address}"


def _malformed(where: str, fields: Mapping[str, object]) -> Iterator[str]:
    for key in ("host_ip", "device_ip", "backup_device_ip"):
        if (value := fields.get(key)) and not is_address(str(value)):
            yield f"{key} {value!r} of {where} is not an IP address"
    for key in ("host_port", "device_port", "backup_device_port"):
        port = str(fields.get(key) or "")
        if port and not (port.isdecimal() and len(port) < 6 and 0 < int(port) < 65536):
            yield f"{key} {port!r} of {where} is not a port from 1 to 65535"


def _super_pod_defects(table: RankTable) -> Iterator[str]:
    if not table.super_pods:
        return
    if table.version != "1.2":
        yield f"super_pod_list needs version '1.2', not {table.version!r}"
    for name in _repeated(pod.super_pod_id for pod in table.super_pods):
        yield f"duplicate super_pod_id {name!r}"
    ranks = {server.server_id: server.ranks for server in table.servers}
    memberships = Counter(name for pod in table.super_pods for name in pod.server_ids)
    for name in sorted(memberships.keys() - ranks.keys()):
        yield f"super_pod_list names server {name!r}, which is not in server_list"
    for server in table.servers:
        if (count := memberships[server.server_id]) != 1:
            yield f"server {server.server_id!r} is in {count} super pods; it must be in one"
        for device in server.devices:
            if not device.extra.get("super_device_id"):
                yield f"super_device_id is missing for device {device.device_id} of server {server.server_id!r}"
    pods = ((pod.super_pod_id, [r for name in pod.server_ids for r in ranks.get(name, [])]) for pod in table.super_pods)
    for name in _interleaved(pods):
        yield f"the servers of super pod {name!r} are not adjacent in rank order"


def _repeated(values: Iterable[T | None]) -> list[T]:
    return [value for value, count in Counter(values).items() if count > 1 and value is not None]


def _interleaved(groups: Iterable[tuple[str, list[int]]]) -> list[str]:
    """Returns the names of the groups that have another group's rank between two of their own."""
    owners = [name for _, name in sorted((rank, name) for name, ranks in groups for rank in ranks)]
    return _repeated(name for name, _ in groupby(owners))
