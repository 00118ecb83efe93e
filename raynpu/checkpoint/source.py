"""Finds the checkpoint that a user names: a checkpoint folder, a run folder, or `RUN@best`."""

import logging

from raynpu.checkpoint.manifest import MANIFEST
from raynpu.checkpoint.store import CheckpointStore
from raynpu.errors import InputError
from raynpu.storage import Location


def find_checkpoint(source: str) -> Location:
    folder = Location.parse(source.removesuffix("@best"))
    if (folder / MANIFEST).exists() or folder.parent.name == "checkpoints":
        return folder
    store = CheckpointStore(folder, _warn_of_skipped)
    if not folder.is_folder() or not store.scan():
        raise InputError(f"{folder} is neither a checkpoint nor a run that has one.")
    step = store.held.best if source.endswith("@best") else store.latest
    if step is None:
        raise InputError(f"{folder} has no best checkpoint, since none was saved at an evaluation.")
    return store.folder(step)


def _warn_of_skipped(step: int, reason: str) -> None:
    logging.getLogger("raynpu").warning("Skipping a checkpoint: %s.", reason)
