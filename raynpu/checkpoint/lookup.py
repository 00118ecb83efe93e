"""Finds the checkpoint that a user names: a checkpoint folder, a run folder, `RUN@best` or `RUN@500`."""

import logging
import re

from raynpu.checkpoint.manifest import MANIFEST
from raynpu.checkpoint.store import CheckpointStore
from raynpu.errors import InputError
from raynpu.storage import Location

_MOST_STEPS_TO_LIST = 20


def split_source(source: str, storage: str | None = None) -> tuple[Location, str | None]:
    """Returns a source's folder and what follows its `@`. A name that is not a path may be a run in `storage`."""
    match = re.fullmatch(r"(.+)@(best|\d{1,12})", source, re.DOTALL)
    readings = [(match[1], match[2])] if match else []
    # A folder may have such a name itself. In an address, the ending would be taken for part of the options.
    if not match or "://" not in source:
        readings.insert(0, (source, None))
    folders = [(Location.parse(name), choice) for name, choice in readings]
    if storage and "/" not in source:
        folders += [(Location.parse(storage) / name / "checkpoints", choice) for name, choice in readings]
    for index, (folder, choice) in enumerate(folders):
        if folder.exists():
            return folder if index < len(readings) else folder.parent, choice
    return folders[len(readings) - 1]


def find_checkpoint(source: str, storage: str | None = None) -> Location:
    """Returns the folder of the checkpoint that `source` names. For a run without `@`, that is the latest."""
    folder, choice = split_source(source, storage)
    if (folder / MANIFEST).exists() or folder.parent.name == "checkpoints":
        if choice not in (None, "best"):
            raise InputError(f"{folder} is one checkpoint. @{choice} chooses among those of a run.")
        return folder
    store = CheckpointStore(folder, _warn_of_skipped)
    if not folder.is_folder() or not store.scan():
        raise InputError(f"{folder} is neither a checkpoint nor a run that has one.")
    step = store.latest if choice is None else store.held.best if choice == "best" else int(choice)
    if step is None:
        raise InputError(
            f"{folder} has no best checkpoint, since none was saved at an evaluation, or the scores missed a class."
        )
    if step not in store.held.good:
        steps = ", ".join(map(str, sorted(store.held.good)[-_MOST_STEPS_TO_LIST:]))
        raise InputError(
            f"{folder} has no checkpoint of step {step}. It has {steps}; checkpoint.at keeps a step for good."
        )
    return store.folder(step)


def _warn_of_skipped(step: int, reason: str) -> None:
    logging.getLogger("raynpu").warning("Skipping a checkpoint: %s.", reason)
