"""Reads a rank table. Broken JSON or a broken structure raises InputError; other faults become the table's defects."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from raynpu.accelerators.npu.rank_table.table import GROUP_LIST, Device, RankTable, Server, SuperPod
from raynpu.accelerators.npu.text_file import parse_file
from raynpu.errors import InputError

MAX_DEPTH = 16  # the deepest form nests seven levels

_TOP_KEYS = ("server_list", "server_count", "group_list", "group_count")
_Object = dict[str, Any]


def load(path: str | Path) -> RankTable:
    """Reads and validates a rank table file. Raises InputError."""
    return parse_file(path, lambda text: parse(text).validated())


def parse(text: str) -> RankTable:
    """Parses a rank table without validating it. Numbers may be quoted, as `RankTable.to_json` writes them, or not."""
    return _Reader().table(text)


def is_rank_table(text: str) -> bool:
    """Returns whether the text is meant as a rank table, even a damaged one or a scheduler's empty placeholder."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return text.lstrip().startswith(("{", "/", "```")) and any(key in text for key in _TOP_KEYS)
    return _has_table_keys(document)


def _has_table_keys(document: object) -> bool:
    return isinstance(document, dict) and (
        any(key in document for key in _TOP_KEYS) or document.get("status") == "initializing"
    )


class _Reader:
    """A parser for one rank table, which collects the defects that only the file shows."""

    def __init__(self) -> None:
        self.defects: list[str] = []

    def table(self, text: str) -> RankTable:
        document = self._decode(text)
        if not _has_table_keys(document):
            raise InputError("not a rank table: expected a JSON object with server_list or group_list.")
        if "group_list" in document and "server_list" not in document:
            version = GROUP_LIST
            servers = self._servers_of_groups(document)
        else:
            version = _text(document, "version")
            servers = self._servers(document)
        pods = tuple(
            SuperPod(_text(pod, "super_pod_id"), tuple(_text(s, "server_id") for s in _objects(pod, "server_list")))
            for pod in _objects(document, "super_pod_list")
        )
        return RankTable(servers, version, _text(document, "status"), pods, tuple(self.defects))

    def _decode(self, text: str) -> Any:
        too_deep = InputError(f"the JSON is nested deeper than the limit of {MAX_DEPTH} levels.")
        try:
            document = json.loads(
                text, parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=self._object
            )
        except json.JSONDecodeError as error:
            raise InputError(_syntax_message(text, error)) from None
        except RecursionError:
            raise too_deep from None
        if _deeper_than(document, MAX_DEPTH):
            raise too_deep
        return document

    def _object(self, pairs: list[tuple[str, object]]) -> _Object:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                self.defects.append(f"duplicate key {key!r} in one object")
        return dict(pairs)

    def _servers(self, document: _Object) -> tuple[Server, ...]:
        servers = []
        for entry in _objects(document, "server_list"):
            name = _text(entry, "server_id")
            devices = tuple(self._device(device, name) for device in _objects(entry, "device"))
            servers.append(Server(name, devices, _without(entry, "server_id", "device")))
        self._check_count(document, "server_count", len(servers))
        return tuple(servers)

    def _servers_of_groups(self, document: _Object) -> tuple[Server, ...]:
        """Returns the servers of a table in the older `group_list` form.

        An instance is a container or a process, so several may share a server. A device without a stated rank takes its
        position in the file.
        """
        devices: dict[str, list[Device]] = {}
        position = 0
        groups = _objects(document, "group_list")
        self._check_count(document, "group_count", len(groups))
        for group in groups:
            instances = _objects(group, "instance_list")
            start = position
            for instance in instances:
                name = _text(instance, "server_id")
                devices.setdefault(name, [])
                for entry in _objects(instance, "devices"):
                    devices[name].append(
                        self._device({"rank_id": instance.get("rank_id", str(position))} | entry, name)
                    )
                    position += 1
            self._check_count(group, "instance_count", len(instances))
            self._check_count(group, "server_num", len({_text(instance, "server_id") for instance in instances}))
            self._check_count(group, "device_count", position - start)
            self._check_count(group, "device_num", position - start)
        return tuple(Server(name, tuple(found)) for name, found in devices.items())

    def _device(self, entry: _Object, server_id: str) -> Device:
        device_id, rank_id = (self._id(entry, key, server_id) for key in ("device_id", "rank_id"))
        extra = _without(entry, "device_id", "rank_id", "device_ip")
        return Device(device_id, rank_id, _text(entry, "device_ip") or None, extra)

    def _id(self, entry: _Object, key: str, server_id: str) -> int | None:
        value = _text(entry, key)
        if re.fullmatch(r"[0-9]{1,9}", value):
            return int(value)
        problem = f"is {value!r}, not a whole number from 0" if value else "is missing"
        self.defects.append(f"{key} of a device of server {server_id!r} {problem}")
        return None

    def _check_count(self, parent: _Object, key: str, actual: int) -> None:
        if key in parent and _text(parent, key) != str(actual):
            self.defects.append(f"{key} is {parent[key]!r}, but the table lists {actual}")


def _objects(parent: _Object, key: str) -> list[_Object]:
    value = parent.get(key) or []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise InputError(f"{key} must be a list of objects, but is {json.dumps(value)[:80]}.")
    return value


def _text(parent: _Object, key: str) -> str:
    value = parent.get(key)
    return "" if value is None else str(value)


def _without(entry: _Object, *keys: str) -> _Object:
    return {key: value for key, value in entry.items() if key not in keys}


def _deeper_than(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_deeper_than(child, levels - 1) for child in children)


def _syntax_message(text: str, error: json.JSONDecodeError) -> str:
    rest = text[error.pos :].strip()
    if not text.strip():
        return "the file is empty."
    if not rest or error.msg.startswith("Unterminated string"):
        return f"truncated JSON: the text ends at line {error.lineno}, before the table does. Copy the file again."
    # The examples in Huawei's manuals carry comments, which HCCL itself refuses.
    advice = " JSON allows no comments; delete them." if rest.startswith(("//", "/*", "#")) else ""
    return f"invalid JSON at line {error.lineno}, column {error.colno}, near {rest[:20]!r}: {error.msg}.{advice}"
