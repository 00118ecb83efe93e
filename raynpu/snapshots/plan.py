"""What the driver tells the ranks about snapshots."""

from dataclasses import dataclass

from raynpu.snapshots.segments import Segment


@dataclass(frozen=True)
class SnapshotToResume:
    # As JSON, which the driver then encodes once for all nodes.
    manifest: str
    # For each of the manifest's files: its segment, and the nodes that hold that.
    segments: list[tuple[Segment, list[str]]]


@dataclass(frozen=True)
class SnapshotPlan:
    # The name of each node's `SegmentFolder`.
    folders: dict[str, str]
    # For each node with ranks, the one that gets their second copies.
    partners: dict[str, str]
    resume: SnapshotToResume | None
