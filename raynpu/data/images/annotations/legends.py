"""Reads the class lists that CVAT, Roboflow and labelme write beside their masks."""

from __future__ import annotations

import csv
import re
from dataclasses import dataclass
from pathlib import Path

from raynpu.data.images.annotations.records import lines_of, numbered_lines
from raynpu.data.images.class_names import check_spelling, is_background
from raynpu.data.images.files.mask_files import Color
from raynpu.data.images.labels import voc_color
from raynpu.errors import InputError

OF_ROBOFLOW = "_classes.csv"
_BLACK = (0, 0, 0)
# A line of CVAT's is a name, a colour, parts and actions, with colons between them.
_WITH_A_COLOR = re.compile(r"(.+):\s*(\d{1,3})\s*,\s*(\d{1,3})\s*,\s*(\d{1,3})\s*(?::.*)?")
_WITHOUT_A_COLOR = re.compile(r"([^:]+):(?::.*)?")


@dataclass(frozen=True)
class Legend:
    """A labelling tool's list of the classes in a folder of masks."""

    path: Path
    # In the order of the masks' labels.
    names: list[str]
    colors: list[Color] | None = None

    def labels_among(self, classes: list[str]) -> list[int | None] | None:
        """Returns the index in `classes` of each of the legend's names, or None for a name that is not there.

        Returns None if no name but the background matches. The labels then go by their order.
        """
        if not {name for name in self.names if not is_background(name)} & set(classes):
            return None
        others = [name for name in self.names if name not in classes and not is_background(name)]
        if others and (missing := [name for name in classes[1:] if name not in self.names]):
            check_spelling({**dict.fromkeys(classes, "data.classes"), others[0]: self.path})
            raise InputError(
                f"{self.path} has the class {others[0]!r}, and data.classes has {missing[0]!r}. If they are one "
                "class, spell them alike. If they are two, name both in data.classes."
            )
        return [classes.index(name) if name in classes else None if name in others else 0 for name in self.names]


def find_legend(masks: Path) -> Legend | None:
    """Returns the class list that belongs to a folder of masks, if there is one."""
    if (path := masks / OF_ROBOFLOW).is_file():
        return _checked(_of_roboflow(path))
    for folder in (masks, masks.parent) if masks.name.startswith("SegmentationClass") else (masks,):
        if (path := folder / "labelmap.txt").is_file():
            return _checked(_of_cvat(path))
        if (path := folder / "class_names.txt").is_file():
            return _checked(Legend(path, lines_of(path)))
    return None


def _of_cvat(path: Path) -> Legend:
    lines = [(number, line) for number, line in numbered_lines(path) if not line.startswith("#")]
    if not any(":" in line for _, line in lines):
        return Legend(path, [line for _, line in lines])
    names: list[str] = []
    colors: list[Color | None] = []
    for number, line in lines:
        match = _WITH_A_COLOR.fullmatch(line)
        color = (int(match[2]), int(match[3]), int(match[4])) if match else None
        if not (match := match or _WITHOUT_A_COLOR.fullmatch(line)) or (color and max(color) > 255):
            raise InputError(f"Line {number} of {path} is not a name and a colour, as in rust:250,50,83::")
        names.append(match[1].strip())
        colors.append(color)
    # CVAT paints what no shape covers black, unless the task has a background of its own.
    if not any(map(is_background, names)) and _BLACK not in colors:
        names.insert(0, "background")
        colors.insert(0, _BLACK)
    return Legend(path, names, [color or voc_color(label) for label, color in enumerate(colors)])


def _of_roboflow(path: Path) -> Legend:
    names: list[str] = []
    for number, line in numbered_lines(path)[1:]:
        cells = [cell.strip() for cell in next(csv.reader([line], skipinitialspace=True))]
        if not any(cells):
            continue
        if len(cells) < 2 or cells[0] != str(len(names)) or not cells[1]:
            raise InputError(
                f"Line {number} of {path} is not the pixel value {len(names)}, a comma and a class's name."
            )
        names.append(cells[1])
    return Legend(path, names)


def _checked(legend: Legend) -> Legend:
    if len(legend.names) < 2:
        raise InputError(f"{legend.path} names fewer than two classes, the background included.")
    for what, values in (("name", legend.names), ("colour", legend.colors or [])):
        firsts: dict[object, int] = {}
        for label, value in enumerate(values):
            if (first := firsts.setdefault(value, label)) != label:
                raise InputError(
                    f"{legend.path} gives {legend.names[first]!r} and {legend.names[label]!r} one {what}, so the "
                    "masks cannot tell them apart. Change one in the labelling tool, and export again."
                )
    return legend
