"""YOLO's polygons: a text file for each image, and the names and folders in `data.yaml`."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from raynpu.config.text import read_mapping, read_text
from raynpu.data.images import coco
from raynpu.data.images.folders import require_images
from raynpu.errors import InputError


class Description:
    def __init__(self, root: Path) -> None:
        files = [root] if root.is_file() else sorted(root.glob("data.yaml")) or sorted(root.glob("*.y*ml"))
        if len(files) != 1:
            raise InputError(f"data.layout=yolo needs one data.yaml in {root}, or that file as data.root.")
        self.path, self._content = files[0], read_mapping(str(files[0]))
        names: Any = self._content.get("names")
        if not names or not isinstance(names, list | dict):
            raise InputError(f"{self.path} has no `names` of classes.")
        numbered = names.items() if isinstance(names, dict) else enumerate(names)
        self.names: dict[str, str] = {}
        for number, name in numbered:
            if type(name) not in (str, int):
                raise InputError(f"The name of class {number} in {self.path} is not read as text. Put it in quotes.")
            self.names[str(number)] = str(name)

    def has(self, split: str) -> bool:
        return bool(self._content.get(split))

    def files(self, split: str) -> dict[str, tuple[Path, Path]]:
        """Each image and its labels, by the image's name."""
        entries = self._content.get(split) or []
        found = {}
        for entry in entries if isinstance(entries, list) else [entries]:
            place = self._find(str(entry))
            if place.is_dir():
                images = require_images(place)
            else:
                images = [self._find(line.strip()) for line in read_text(place).splitlines() if line.strip()]
            for image in images:
                # The labels lie in a twin of the last folder that is called "images", or else beside the images.
                before, folder, after = image.absolute().as_posix().rpartition("/images/")
                labels = Path(before + "/labels/" * bool(folder) + after).with_suffix(".txt")
                found[after if folder and after not in found else image.as_posix()] = image, labels
        return found

    def _find(self, entry: str) -> Path:
        """Roboflow begins its paths with a `../` too many, and CVAT with a `data/`."""
        root, entry = self.path.parent, entry.replace("\\", "/")
        candidates = [root / entry.removeprefix(lead) for lead in ("../", "", "data/")]
        candidates.append(root / str(self._content.get("path") or "") / entry)
        if found := next((path for path in candidates if path.exists()), None):
            return found
        raise InputError(f"{self.path} names {entry}, which is not in {root}.")


def read_mask(
    path: Path, size: tuple[int, int], names: dict[str, str], labels: dict[str, int], boxes: bool, ignored: Counter[str]
) -> np.ndarray:
    (height, width), layers = size, []
    for number, line in enumerate(read_text(path).splitlines() if path.exists() else [], 1):
        if not line.strip():
            continue
        try:
            category, *values = map(float, line.split())
            points = np.reshape(values, (-1, 2))
        except ValueError:
            raise InputError(f"Line {number} of {path} is not a class followed by pairs of numbers.") from None
        if (name := names.get(f"{category:g}")) is None:
            raise InputError(f"Line {number} of {path} has class {category:g}, beyond the {len(names)} names.")
        if len(points) < 2 or not (np.abs(points - 0.5) < 1.5).all():
            raise InputError(f"Line {number} of {path} needs coordinates as shares of the image, from 0 to 1.")
        points = points * (width, height)
        if name not in labels:
            ignored[coco.not_a_class(name)] += 1
        elif len(points) == 2 and not boxes:
            ignored[coco.BOXES] += 1
        else:
            # A box is its centre and its size.
            is_box = len(points) == 2
            outline = coco.box_outline(*(points[0] - points[1] / 2), *points[1]) if is_box else points.ravel().tolist()
            covered = coco.decode([outline], height, width)
            assert covered is not None
            layers.append((labels[name], covered))
    return coco.paint(layers, height, width)
