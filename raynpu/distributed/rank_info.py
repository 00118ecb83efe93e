"""Where a rank runs in the cluster."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Place:
    """One device of a node, or the whole node if `device_id` is None."""

    node: str
    device_id: str | None = None

    def covers(self, other: Place) -> bool:
        """Returns whether `other` is this place, or a device of this whole node."""
        return self.node == other.node and self.device_id in (None, other.device_id)

    def __str__(self) -> str:
        return f"node {self.node}" if self.device_id is None else f"device {self.device_id} of node {self.node}"


@dataclass(frozen=True)
class RankInfo:
    """A rank's number, node and device, as the launcher has assigned them."""

    rank: int
    size: int
    # Also the index of the rank's device among the visible ones.
    local_rank: int
    local_size: int
    node: str
    node_rank: int
    # The node's address, as the other ranks reach it.
    address: str
    device: str
    cores: int
    # The node's id for the rank's device, such as 9 for the second device of the mask "8,9".
    device_id: str | None = None
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def place(self) -> Place:
        return Place(self.node, self.device_id)

    def __str__(self) -> str:
        device = self.device if self.device_id is None else f"{self.device} {self.device_id}"
        return f"rank {self.rank} (node {self.node}, {device})"
