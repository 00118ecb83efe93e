"""The driver's side of checkpoints: listing, committing and deleting them. `rules` decides what may be deleted."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from pydantic import PositiveInt, TypeAdapter, ValidationError

from raynpu.checkpoint.manifest import MANIFEST, DamagedCheckpoint, Manifest, read_manifest
from raynpu.errors import InputError
from raynpu.rules import CheckpointInventory, SavedCheckpoint
from raynpu.storage import Location

_FOLDER = re.compile(r"step-(\d{8,})")
_SHARD = re.compile(r"\.?rank\d+-\w+\.safetensors(\.\w+\.tmp)?")
_PINS = "pinned_steps.json"
# The event which says that a wrong device may have spoilt all checkpoints so far that come after its step.
STEPS_IN_DOUBT = "steps_in_doubt"
STEP_LIST = TypeAdapter(list[PositiveInt])


def checkpoint_folder(run: Location, step: int) -> Location:
    return run / "checkpoints" / f"step-{step:08d}"


def shard_name(rank: int, tag: str) -> str:
    """Returns a rank's file name. It includes the attempt's `tag`, so that no two attempts write the same file."""
    return f"rank{rank:05d}-{tag}.safetensors"


class CheckpointStore:
    """The checkpoints of one run. `held` says which are good, damaged, unfinished or pinned."""

    def __init__(self, run: Location, on_damage: Callable[[int, str], None] = lambda step, reason: None) -> None:
        self._run = run
        self.on_damage = on_damage
        self.held = CheckpointInventory()
        # Steps that were committed and not deleted since. Only this tells a lost manifest from an unfinished save.
        self._committed: set[int] = set()
        self._written_pins: set[int] = set()

    def folder(self, step: int) -> Location:
        return checkpoint_folder(self._run, step)

    def manifest(self, step: int) -> Manifest:
        return read_manifest(self.folder(step))

    def has_manifest(self) -> bool:
        return any((self.folder(step) / MANIFEST).exists() for step in reversed(self._folders()))

    def newest_manifest(self) -> Manifest | None:
        """Returns the manifest of the newest checkpoint whose files are all there, or None."""
        for step in reversed(self._folders()):
            with suppress(DamagedCheckpoint):
                return self.manifest(step)
        return None

    def replay_events(self, events: Iterable[dict[str, Any]]) -> None:
        """Learns from their events what the run's earlier jobs saved, deleted and came to doubt."""
        for event in events:
            if event["event"] == "checkpoint_saved":
                self._note_committed(event["step"])
                self.held.damaged.pop(event["step"], None)
            elif event["event"] == "checkpoint_deleted":
                self._note_deleted(event["step"])
                if event["step"] in self.held.damaged and not (self.folder(event["step"]) / MANIFEST).exists():
                    del self.held.damaged[event["step"]]
            elif event["event"] == STEPS_IN_DOUBT:
                for step in [step for step in self._committed if step > event["step"]]:
                    self.held.damaged[step] = f"{self.folder(step)} has steps of a device that proved wrong"

    def scan(self) -> dict[int, SavedCheckpoint]:
        """Refreshes `held`, and returns the complete checkpoints, oldest first. Nothing may be writing meanwhile."""
        held = self.held
        folders = self._folders()
        held.good = {}
        held.unfinished = set()
        for step in sorted(set(folders) - held.damaged.keys()):
            try:
                self._add_good(self.manifest(step), step)
            except DamagedCheckpoint as damage:
                entries = self.folder(step).sizes()
                if MANIFEST in entries or step in self._committed:
                    self.mark_damaged(step, str(damage))
                else:
                    held.unfinished.add(step)
        # People delete old checkpoints by hand, which calls for no warning.
        for step in self._committed.difference(folders):
            held.damaged[step] = f"{self.folder(step)} is missing"
        return dict(held.good)

    @property
    def latest(self) -> int | None:
        return self.held.latest

    def mark_damaged(self, step: int, reason: str) -> None:
        self.held.good.pop(step, None)
        if step not in self.held.damaged:
            self.held.damaged[step] = reason
            self.on_damage(step, reason)

    def read_pins(self, also: Iterable[int]) -> None:
        """Reads the steps that earlier jobs have pinned, and pins those in `also` too."""
        file = self._run / _PINS
        try:
            self._written_pins = set(STEP_LIST.validate_json(file.read()) if file.exists() else ())
        except ValidationError:
            raise InputError(f"{file} is damaged. It must list the steps to keep for good, as in [500, 900].") from None
        self.held.pinned |= {*also, *self._written_pins}

    def write_pins(self) -> None:
        """Records the pinned steps that have a checkpoint, for later jobs with other settings."""
        pins = self._written_pins | self.held.pinned.intersection([*self.held.good, *self.held.damaged])
        if pins != self._written_pins:
            (self._run / _PINS).write_json(sorted(pins), indent=None)
            self._written_pins = pins

    def commit(self, manifest: Manifest) -> None:
        """Writes the manifest, which makes the shards that it lists a checkpoint."""
        folder = self.folder(manifest.step)
        sizes = folder.sizes()
        for shard_file in manifest.files:
            if sizes.get(shard_file.name) != shard_file.size:
                raise OSError(f"{shard_file.name} was written, yet the driver does not see it whole in {folder}")
        (folder / MANIFEST).write([manifest.model_dump_json().encode()])
        self.held.damaged.pop(manifest.step, None)
        self.held.unfinished.discard(manifest.step)
        self._add_good(manifest, manifest.step)
        # An earlier attempt at this step may have left files, under other names.
        for name in sizes.keys() - {file.name for file in manifest.files}:
            if _SHARD.fullmatch(name):
                with suppress(OSError):
                    (folder / name).delete()

    def delete(self, step: int) -> None:
        # The manifest goes first, so that a deletion cut short leaves no checkpoint that looks whole.
        (self.folder(step) / MANIFEST).delete()
        self._note_deleted(step)
        self.folder(step).delete()

    def delete_files(self, step: int) -> None:
        """Deletes a checkpoint but not its folder, in which the ranks may be saving that step again."""
        names = [MANIFEST, *(file.name for file in self.manifest(step).files)]
        self._note_deleted(step)
        self.held.unfinished.add(step)
        for name in names:
            (self.folder(step) / name).delete()

    def discard(self, step: int, tag: str) -> None:
        """Removes what a failed save wrote. Another checkpoint of that step stays, even if it is damaged."""
        folder = self.folder(step)
        entries = folder.sizes()
        if MANIFEST in entries and step not in self.held.damaged and f"-{tag}." in self.manifest(step).files[0].name:
            return
        own = [name for name in entries if f"-{tag}." in name]
        if len(own) == len(entries):
            folder.delete()
        else:
            for name in own:
                (folder / name).delete()

    def _add_good(self, manifest: Manifest, step: int) -> None:
        if manifest.step != step:
            raise DamagedCheckpoint(f"{self.folder(step)} is damaged: it holds step {manifest.step}")
        progress = manifest.progress
        self.held.good[step] = SavedCheckpoint(
            manifest.score, progress.skipped_steps, progress.scores_since, progress.trusted_step
        )
        self.held.pinned |= {pin for pin in manifest.config.get("checkpoint", {}).get("at", ()) if pin <= step}
        self._note_committed(step)

    def _note_committed(self, step: int) -> None:
        self._committed.add(step)
        self.held.deleted.discard(step)

    def _note_deleted(self, step: int) -> None:
        if step in self._committed:
            self.held.deleted.add(step)
        self._committed.discard(step)
        self.held.unfinished.discard(step)
        self.held.good.pop(step, None)

    def _folders(self) -> list[int]:
        names = (self._run / "checkpoints").sizes()
        return sorted(int(match[1]) for name in names if (match := _FOLDER.fullmatch(name)))
