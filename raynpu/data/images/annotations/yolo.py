"""Reads YOLO's polygons: a text file for each image, and the class names and folders in `data.yaml`."""

from pathlib import Path
from typing import Any

import numpy as np

from raynpu.config.text import read_mapping
from raynpu.data.images.annotations import subsets
from raynpu.data.images.annotations.outlines import LabelCanvas
from raynpu.data.images.annotations.records import lines_of, numbered_lines
from raynpu.data.images.files.folders import find_files, images_in
from raynpu.data.images.notes import Notes
from raynpu.errors import InputError

_NAMES_FILE = "classes.txt"


class Description:
    """The class names and the subsets of a YOLO data set, from its `data.yaml` or `classes.txt`."""

    def __init__(self, root: Path) -> None:
        files = [root] if root.is_file() else sorted(root.glob("data.yaml")) or sorted(root.glob("*.y*ml"))
        self._content: dict[str, Any]
        if len(files) == 1:
            self.path = files[0]
            self._content = read_mapping(str(self.path))
        elif not files and (root / _NAMES_FILE).is_file():
            # Label Studio writes the names alone.
            self.path = root / _NAMES_FILE
            self._content = {"names": lines_of(self.path), "train": "images"}
        else:
            raise InputError(f"data.layout=yolo needs one data.yaml in {root}, or that file as data.root.")
        if self._content.get("kpt_shape"):
            raise InputError(f"{self.path} has kpt_shape, so its labels are poses. Export them for segmentation.")
        names = self._content.get("names")
        if not names or not isinstance(names, list | dict):
            raise InputError(f"{self.path} has no `names` of classes.")
        numbered = names.items() if isinstance(names, dict) else enumerate(names)
        self.names: dict[str, str] = {}
        for number, name in numbered:
            if type(name) not in (str, int):
                raise InputError(f"The name of class {number} in {self.path} is not read as text. Put it in quotes.")
            self.names[str(number)] = str(name)
        # CVAT gives each subset a list, under whatever name its task has.
        self._subsets = {
            str(key): entries if isinstance(entries, list) else [entries]
            for key, entries in self._content.items()
            if entries and (subsets.is_of_a_split(str(key)) or entries == f"{key}.txt")
        }

    def has(self, split: str) -> bool:
        """Whether the split has images other than the training images."""
        entries = self._entries(split)
        # Roboflow names all three folders, and writes those that have images.
        if "roboflow" in self._content and not any(map(self._look_for, entries)):
            return False
        # Ultralytics demands a `val`, so people who have none repeat `train` there.
        return bool(entries) and self._places(split) != self._places("train")

    def check_names(self) -> None:
        for number, name in self.names.items():
            if not name.strip():
                raise InputError(f"{self.path} gives the class {number} no name in `names`.")

    def files(self, split: str, notes: Notes) -> dict[str, tuple[Path, Path]]:
        """Returns the paths of each image and of its label file, by the image's name."""
        found = {}
        for place in map(self._find, self._entries(split)):
            images = images_in(place, notes) if place.is_dir() else list(map(self._find, lines_of(place)))
            for image in images:
                _, folder, name = image.absolute().as_posix().rpartition("/images/")
                found[name if folder and name not in found else image.as_posix()] = image, _labels_of(image)
            if place.is_dir():
                note_orphans(_labels_of(place / "any").parent, list(map(_labels_of, images)), notes)
        for subset in subsets.unused(self._subsets) if split == "train" else []:
            notes.leave_out("other_subsets", f"{self.path} has the subset {subset!r}")
        return found

    def _entries(self, split: str) -> list[str]:
        subset = subsets.subset_for(split, self._subsets)
        return list(map(str, self._subsets[subset])) if subset else []

    def _places(self, split: str) -> set[Path | str]:
        return {self._look_for(entry) or entry for entry in self._entries(split)}

    def _find(self, entry: str) -> Path:
        if found := self._look_for(entry):
            return found
        raise InputError(f"{self.path} names {entry}, which is not in {self.path.parent}.")

    def _look_for(self, entry: str) -> Path | None:
        """Resolves a path of `data.yaml`. Roboflow begins them with an extra `../`, and CVAT with `data/`."""
        root = self.path.parent
        entry = entry.replace("\\", "/")
        candidates = [root / entry.removeprefix(lead) for lead in ("../", "", "data/")]
        candidates.append(root / str(self._content.get("path") or "") / entry)
        return next((path for path in candidates if path.exists()), None)


def note_orphans(folder: Path, used: list[Path], notes: Notes) -> None:
    """Notes the label files in the folder that have objects, and are not among those `used`."""
    for path in sorted(set(find_files(folder, {".txt"}) if folder.is_dir() else []) - set(used)):
        # Lists of names and of images lie there too.
        first_line = next(iter(lines_of(path)), "").split()
        if len(first_line) >= 5 and first_line[0].isdecimal():
            notes.leave_out("orphan_labels", f"{path} has no image of the same stem")


def _labels_of(image: Path) -> Path:
    """Returns an image's label file: under `labels` in place of the last `images` folder, or else beside it."""
    before, folder, after = image.absolute().as_posix().rpartition("/images/")
    return Path(before + "/labels/" * bool(folder) + after).with_suffix(".txt")


def read_mask(path: Path, names: dict[str, str], canvas: LabelCanvas) -> np.ndarray:
    """Returns the labels that a YOLO text file describes. A missing file means an image without objects."""
    for number, line in numbered_lines(path) if path.exists() else []:
        place = f"Line {number} of {path}"
        try:
            category, *values = map(float, line.split())
            points = np.reshape(values, (-1, 2))
        except ValueError:
            raise InputError(f"{place} is not a class followed by pairs of numbers.") from None
        if (name := names.get(f"{category:g}")) is None:
            raise InputError(f"{place} has class {category:g}, beyond the {len(names)} names.")
        if len(points) < 2 or not (np.abs(points - 0.5) < 1.5).all():
            raise InputError(f"{place} needs coordinates as shares of the image, from 0 to 1.")
        points = points * canvas.size[::-1]
        # A box is its centre and its size.
        box = [*(points[0] - points[1] / 2), *points[1]] if len(points) == 2 else None
        try:
            canvas.add(name, [points.ravel().tolist()], box, place)
        except ValueError:
            raise InputError(f"{place} has an object that lies within the image's first pixel.") from None
    return canvas.labels()
