"""Writes a folder atomically, so that it is either complete or absent, and by one process at a time."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from raynpu.errors import InputError, RunFailed
from raynpu.run.lease import Lease
from raynpu.run.side_files import read_side_file
from raynpu.storage import Location

_PARTIAL = ".partial"
_PLACED = "placed.json"
# Each library refuses to load a folder that lacks its entry file.
_ENTRY_FILES = ("model.pt2", "model.onnx", "adapter_config.json", "config.json", "raynpu.json")


def entry_files_last(names: Iterable[str]) -> list[str]:
    """Orders a model's files so that nothing loads the folder while they arrive one by one."""
    return sorted(names, key=lambda name: _ENTRY_FILES.index(name) if name in _ENTRY_FILES else -1)


@contextmanager
def whole_folder(target: Location) -> Iterator[Path]:
    """Yields an empty draft folder, which becomes `target` if the block succeeds. `target` must be absent or empty."""
    if target.is_local:
        target = Location.parse(os.path.realpath(target.path))
    is_renamed = _can_be_renamed_onto(target)
    work = target.parent / f".{target.name}{_PARTIAL}" if is_renamed else target / _PARTIAL
    _check_free(target)
    lease = _FolderLease(work, target)
    try:
        with lease, _removed_afterwards(work, lease):
            _remove_leftovers(target, work)
            _check_free(target)
            with tempfile.TemporaryDirectory(prefix="raynpu-", dir=work.path if work.is_local else None) as scratch:
                # Only its owner may read a temporary folder, so the draft is a subfolder with the usual permissions.
                (draft := Path(scratch, "draft")).mkdir()
                yield draft
                lease.check()
                if is_renamed:
                    _rename(draft, target)
                else:
                    _place_files(draft, target, work, lease)
    except (OSError, SafetensorError) as error:
        if lease.lost:
            raise lease.held_by({}) from None
        raise RunFailed(f"The export to {target} failed, and nothing was written: {error}") from None


class _FolderLease(Lease):
    """A lease on an export's work folder, with error messages that name the export's target."""

    def __init__(self, work: Location, target: Location) -> None:
        super().__init__(work, say=lambda text: None)
        self._target = target

    def held_by(self, holder: Mapping[str, object]) -> InputError:
        return InputError(f"Another export is writing {self._target}. Choose another folder.")

    def unwritable(self, error: OSError) -> InputError:
        return InputError(f"Cannot write to {self._target}: {error}")


def _can_be_renamed_onto(target: Location) -> bool:
    """Returns whether a rename can put the draft in place of `target`.

    An object store cannot rename, and a mount point or the working directory must not be replaced.
    """
    if not target.is_local or not target.is_folder():
        return target.is_local
    must_stay = os.path.ismount(target.path) or os.path.samefile(target.path, ".")
    is_replaceable = os.access(target.parent.path, os.W_OK) and os.stat(target.path).st_uid == os.getuid()
    return is_replaceable and not must_stay and not (target / _PARTIAL).exists()


def _placed(target: Location) -> list[str]:
    """Returns the files that an unfinished export has put into the folder."""
    return [name for name in read_side_file(target / _PARTIAL / _PLACED).get("names", []) if name in target.sizes()]


def _check_free(target: Location) -> None:
    if target.exists() and (not target.is_folder() or target.sizes().keys() - {_PARTIAL, *_placed(target)}):
        raise InputError(f"{target} exists and is not an empty folder. Nothing was written.")


def _remove_leftovers(target: Location, work: Location) -> None:
    for name in reversed(_placed(target)):
        (target / name).delete()
    for name, size in work.sizes().items():
        if size is None or name == _PLACED:
            (work / name).delete()


@contextmanager
def _removed_afterwards(work: Location, lease: Lease) -> Iterator[None]:
    try:
        yield
    finally:
        with suppress(OSError):
            lease.check()
            # A list of placed files that could not be removed lets the next export remove them.
            if not (work / _PLACED).exists():
                lease.stop_renewing()
                work.delete()


def _rename(draft: Path, target: Location) -> None:
    """Fsyncs the draft and renames it to `target`."""
    if target.exists():
        shutil.copymode(target.path, draft)
    for path in [*draft.rglob("*"), draft]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    os.rename(draft, target.path)


def _place_files(draft: Path, target: Location, work: Location, lease: Lease) -> None:
    """Moves the draft's files into `target` one by one, and lists them first, so that a failure can be undone."""
    names = entry_files_last(os.listdir(draft))
    (work / _PLACED).write_json({"names": names})
    try:
        for name in names:
            lease.check()
            if target.is_local:
                os.rename(draft / name, (target / name).path)
            else:
                Location.parse(draft / name).copy_to(target / name)
    except BaseException:
        with suppress(OSError):
            lease.check()
            _remove_leftovers(target, work)
        raise
    (work / _PLACED).delete()
