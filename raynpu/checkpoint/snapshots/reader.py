"""A rank's side of a resume from memory. It reads its own node's segments in place, and others' over the network."""

from contextlib import suppress
from typing import BinaryIO

from raynpu.checkpoint.manifest import Manifest
from raynpu.checkpoint.shards import checksum_of
from raynpu.checkpoint.snapshots.segments import Segment, SegmentFolder, SnapshotToResume
from raynpu.checkpoint.snapshots.transfer import AskNode, open_remote
from raynpu.distributed.world import World


class SnapshotReader:
    """Presents a snapshot in the nodes' memory as a folder of shard files."""

    def __init__(self, snapshot: SnapshotToResume, folders: dict[str, str], world: World, ask: AskNode | None) -> None:
        self.manifest = Manifest.model_validate_json(snapshot.manifest)
        self._segments = dict(zip((file.name for file in self.manifest.files), snapshot.segments, strict=True))
        self._folders = folders
        self._world = world
        self._ask = ask
        # The node whose copy of each shard has passed its checksum.
        self._sources: dict[str, str | None] = {}

    def verify(self) -> bool:
        """Returns whether every shard has an intact copy. The ranks split the work, and all get the same answer."""
        names = list(self._segments)[self._world.rank :: self._world.size]
        for found in self._world.gather({name: self._node_with_intact_copy(*self._segments[name]) for name in names}):
            self._sources |= found
        return all(self._sources.values())

    def open_entry(self, name: str) -> BinaryIO:
        return self._open(self._segments[name][0], str(self._sources[name]))

    def __str__(self) -> str:
        return f"The snapshot of step {self.manifest.step}"

    def _node_with_intact_copy(self, segment: Segment, nodes: list[str]) -> str | None:
        for node in sorted(nodes, key=lambda node: node != self._world.info.node):
            with suppress(OSError), self._open(segment, node) as file:
                if checksum_of(file) == segment.checksum:
                    return node
        return None

    def _open(self, segment: Segment, node: str) -> BinaryIO:
        if node == self._world.info.node or self._ask is None:
            return SegmentFolder(self._folders[node]).open(segment)
        return open_remote(self._ask, self._folders[node], segment)
