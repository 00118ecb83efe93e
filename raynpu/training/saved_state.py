"""Rank 0's description of a checkpoint or snapshot, from which its manifest is built."""

from dataclasses import dataclass
from typing import Any

from raynpu.checkpoint.index import Index
from raynpu.checkpoint.manifest import Manifest, ShardFile, build_manifest
from raynpu.run.folder import finite
from raynpu.training.messages import StateCopied


@dataclass(frozen=True)
class SavedState:
    tag: str
    layout: dict[str, Any]
    index: Index
    copied: StateCopied

    @property
    def step(self) -> int:
        return self.copied.progress.step

    @property
    def ranks(self) -> int:
        return int(self.layout["workers"])

    def manifest(self, files: list[ShardFile], facts: dict[str, object]) -> Manifest:
        """Builds the manifest. `facts` are the fields that are the same in all of a job's manifests."""
        copied = self.copied
        metrics = None if copied.metrics is None else finite(copied.metrics)
        own = {"step": self.step, "progress": copied.progress, "metrics": metrics, "score": copied.score}
        return build_manifest(self.index, files, layout=self.layout, **own, **facts)
