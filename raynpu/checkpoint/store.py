"""The driver's side of checkpoints: which exist, committing a new one, and retention."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from raynpu.checkpoint.manifest import MANIFEST, DamagedCheckpoint, Manifest, ShardFile, StoredTensor, read_manifest
from raynpu.storage import Location

_FOLDER = re.compile(r"step-(\d{8,})")


def checkpoint_folder(run: Location, step: int) -> Location:
    return run / "checkpoints" / f"step-{step:08d}"


@dataclass(frozen=True)
class Saved:
    score: float | None
    skipped_steps: list[int]


class CheckpointStore:
    def __init__(self, run: Location, on_damage: Callable[[int, str], None] = lambda step, reason: None) -> None:
        self._run, self._on_damage = run, on_damage
        self._good: dict[int, Saved] = {}
        self._damaged: set[int] = set()

    def folder(self, step: int) -> Location:
        return checkpoint_folder(self._run, step)

    def manifest(self, step: int) -> Manifest:
        return read_manifest(self.folder(step))

    def scan(self) -> dict[int, Saved]:
        """The committed checkpoints whose files are all there, oldest first. Nothing may be writing."""
        self._good = {}
        for step in self._folders():
            if step not in self._damaged:
                try:
                    self._remember(self.manifest(step), step)
                except DamagedCheckpoint as damage:
                    self.mark_damaged(step, str(damage))
        return dict(self._good)

    @property
    def latest(self) -> int | None:
        return max(self._good, default=None)

    @property
    def best(self) -> int | None:
        scores = [(saved.score, step) for step, saved in self._good.items() if saved.score is not None]
        return min(scores)[1] if scores else None

    def mark_damaged(self, step: int, reason: str) -> None:
        self._good.pop(step, None)
        if step not in self._damaged:
            self._damaged.add(step)
            self._on_damage(step, reason)

    def commit(self, shards: list[dict[str, Any]], **facts: Any) -> Manifest:
        """Write the manifest for the shards that the ranks reported, in rank order."""
        tensors: dict[str, StoredTensor] = {}
        for file, shard in enumerate(shards):
            for name, (shape, dtype, start, count, blocks) in shard["index"].items():
                tensor = tensors.setdefault(
                    name, StoredTensor(shape=shape, dtype=dtype, pieces=[], column_blocks=blocks)
                )
                if count:
                    tensor.pieces.append((file, start, start + count))
        manifest = Manifest(files=[ShardFile(**shard["file"]) for shard in shards], tensors=tensors, **facts)
        folder = self.folder(manifest.step)
        sizes = folder.sizes()
        for shard_file in manifest.files:
            if sizes.get(shard_file.name) != shard_file.size:
                raise OSError(f"{shard_file.name} was written, yet the driver does not see it whole in {folder}")
        (folder / MANIFEST).write([manifest.model_dump_json().encode()])
        self._damaged.discard(manifest.step)
        self._remember(manifest, manifest.step)
        # An earlier attempt at this step may have left files, under other names.
        for name in sizes.keys() - {MANIFEST, *(file.name for file in manifest.files)}:
            (folder / name).delete()
        return manifest

    def prune(self, keep: int | None, protected: Collection[int]) -> list[int]:
        """Delete what is older than the latest good checkpoint and not kept. Returns the good ones that went."""
        kept = {*sorted(self._good)[-(keep or 0) :], self.best, *protected}
        older = [step for step in self._folders() if step < (self.latest or 0) and step not in kept]
        removed = [step for step in older if step in self._good]
        for step in older:
            self.delete(step)
        return removed

    def delete(self, step: int) -> None:
        self._good.pop(step, None)
        # The manifest goes first, so that a deletion cut short leaves no checkpoint that looks whole.
        (self.folder(step) / MANIFEST).delete()
        self.folder(step).delete()

    def discard_unfinished(self, step: int) -> None:
        if not (self.folder(step) / MANIFEST).exists():
            self.folder(step).delete()

    def _remember(self, manifest: Manifest, step: int) -> None:
        if manifest.step != step:
            raise DamagedCheckpoint(f"{self.folder(step)} is damaged: it holds step {manifest.step}")
        self._good[step] = Saved(manifest.score, manifest.progress.skipped_steps)

    def _folders(self) -> list[int]:
        names = (self._run / "checkpoints").sizes()
        return sorted(int(match[1]) for name in names if (match := _FOLDER.fullmatch(name)))
