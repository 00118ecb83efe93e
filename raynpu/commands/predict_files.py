"""Finds the images that `predict` is given, and the names of their masks."""

import glob
import logging
import os
from collections import Counter
from pathlib import Path

from raynpu.data.images.files.folders import find_files
from raynpu.data.images.files.formats import IMAGE_SUFFIXES, RARE_SUFFIXES, is_companion
from raynpu.data.images.files.headers import read_header
from raynpu.errors import InputError

_KNOWN_SUFFIXES = IMAGE_SUFFIXES | RARE_SUFFIXES


class _AnySuffix:
    def __contains__(self, suffix: object) -> bool:
        return True


def find_images(named: list[str]) -> list[Path]:
    """Returns the image files among these files, folders and globs, and warns of the other files."""
    images = []
    others = {}
    for path in dict.fromkeys(file for name in named for file in _files(name)):
        if is_companion(path):
            continue
        try:
            _require_image(path)
            images.append(path)
        except InputError as error:
            # A file with an image's suffix must be readable, where any other file is only skipped.
            if path.suffix.lower() in _KNOWN_SUFFIXES:
                raise InputError(f"{error}\nNo mask was written. Convert that file, or move it away.") from None
            others[path] = error
    if not images:
        reason = next(iter(others.values()), "")
        raise InputError(f"{named[0]} names no image. {reason}".strip())
    if others:
        logging.getLogger("raynpu").warning("These are no images, and get no mask: %s", ", ".join(map(str, others)))
    return images


def _files(name: str) -> list[Path]:
    matches = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
    if not matches:
        raise InputError(f"{name} names no image.")
    paths = map(Path, matches)
    return [file for path in paths for file in (find_files(path, _AnySuffix()) if path.is_dir() else [path])]


def _require_image(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path} is no file.")
    # GDAL would open a text file as an image if a raw image's header file has the same stem.
    if path.suffix.lower() in (".txt", ".json", ".yaml", ".yml", ".csv", ".md", ".log"):
        raise InputError(f"{path} is text.")
    read_header(path)


def output_names(named: list[str], output: Path) -> dict[Path, Path]:
    """Maps the relative name of each mask and overlay to its image. Raises InputError if an output exists.

    Images whose names differ only in their suffix keep the suffix, as in `a.jp2.png`.
    """
    found = list(dict.fromkeys(file.absolute() for file in find_images(named)))
    is_one_folder = len(named) == 1 and os.path.isdir(named[0])
    base = Path(named[0]).absolute() if is_one_folder else Path(os.path.commonpath([file.parent for file in found]))
    stems = Counter(file.with_suffix("") for file in found)
    targets: dict[Path, Path] = {}
    for file in found:
        stem = file if stems[file.with_suffix("")] > 1 else file.with_suffix("")
        relative = Path(f"{stem.relative_to(base)}.png")
        if (other := targets.setdefault(relative, file)) != file:
            raise InputError(f"{other} and {file} would get the same mask file. Rename one of them.")
        mask = output / "masks" / relative
        # Never overwrite: an existing file may well be a ground-truth mask, which cannot be made again.
        if taken := next(filter(Path.exists, (mask, mask.with_suffix(".tif"), output / "overlays" / relative)), None):
            raise InputError(f"{taken} exists. Choose another --output; nothing was written.")
    return targets
