"""The devices that jobs have found bad. Later jobs avoid them, until `raynpu doctor` clears them."""

from __future__ import annotations

import json
import socket
from contextlib import suppress

import xxhash

from raynpu.distributed.rank_info import Place
from raynpu.errors import InputError
from raynpu.storage import Location


class BadDevices:
    """The list of bad devices for a machine without a lasting Ray cluster: one file for each, in the storage."""

    def __init__(self, storage: str) -> None:
        self._storage = storage

    def read(self) -> dict[Place, str]:
        """Returns the bad places on the present nodes, each with its reason."""
        found = {}
        # An unreadable storage counts as empty. The job reports what is wrong with it later.
        with suppress(OSError, InputError, ValueError):
            nodes = self._nodes()
            found = {Place(node, id): why for node, id, why in map(json.loads, self._entries()) if node in nodes}
        return found

    def add(self, place: Place, reason: str) -> None:
        self._put(_key(place), json.dumps([place.node, place.device_id, reason]).encode())

    def clear(self, place: Place) -> None:
        self._delete(_key(place))

    @property
    def _folder(self) -> Location:
        return Location.parse(self._storage) / ".bad-devices"

    def _nodes(self) -> set[str]:
        return {socket.gethostname()}

    def _entries(self) -> list[bytes]:
        return [(self._folder / name).read() for name in self._folder.sizes() if name.endswith(".json")]

    def _put(self, key: str, entry: bytes) -> None:
        (self._folder / key).write([entry])

    def _delete(self, key: str) -> None:
        (self._folder / key).delete()


def _key(place: Place) -> str:
    return f"{xxhash.xxh64_hexdigest(str(place).encode())}.json"
