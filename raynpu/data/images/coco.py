"""COCO instance annotations as semantic masks."""

import json
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as rle

from raynpu.data.images.class_names import is_background
from raynpu.data.images.headers import MOST_PIXELS
from raynpu.data.images.readers import IGNORED
from raynpu.data.images.schema import DataConfig
from raynpu.errors import InputError

CROWDS = "crowd regions (iscrowd=1), which data.crowd=label would use, as CVAT's brush strokes need"
BOXES = "objects without an outline, whose boxes data.boxes=true would fill"
_FURTHEST_POINT = 1e6


def not_a_class(name: str) -> str:
    return f"objects of {name!r}, which is not in data.classes"


class Annotations:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._shapes: defaultdict[Any, list[dict[str, Any]]] = defaultdict(list)
        try:
            content = json.loads(path.read_bytes())
            self.images = [
                (image["file_name"], image["id"], int(image["height"]), int(image["width"]))
                for image in content["images"]
            ]
            self._categories = sorted(content["categories"], key=lambda category: category["id"])
            self._names = {category["id"]: str(category["name"]) for category in self._categories}
            for annotation in content["annotations"]:
                self._shapes[annotation["image_id"]].append(
                    {key: annotation.get(key) for key in ("category_id", "segmentation", "iscrowd", "bbox")}
                )
            self._used = {shape["category_id"] for shapes in self._shapes.values() for shape in shapes}
            ids = {image_id for _, image_id, _, _ in self.images}
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise InputError(f"{path} is not a COCO instances file: {error!r}") from None
        for category in self._categories:
            # Classes are matched by name, so two without one would become one class.
            if category["id"] in self._used and type(category["name"]) not in (str, int, float):
                raise InputError(f"{path} gives the category {category['id']} no name: {json.dumps(category['name'])}.")
            if (other := self._names[category["id"]]) != str(category["name"]):
                raise InputError(f"{path} gives the id {category['id']} to {category['name']!r} and to {other!r}.")
        self.has_unique_ids = len(ids) == len(self.images)
        self.orphans = sum(len(shapes) for image_id, shapes in self._shapes.items() if image_id not in ids)

    @property
    def names(self) -> list[str]:
        return list(self._names.values())

    @property
    def used_names(self) -> list[str]:
        return [name for id, name in self._names.items() if id in self._used]

    def classes(self, keeps_every_id: bool = False) -> list[str]:
        """Roboflow adds the project's name as a category, which has no objects and is the others' parent."""
        names = self.names
        if not keeps_every_id:
            parents = {category.get("supercategory") for category in self._categories}
            placeholders = {
                category["id"]
                for category in self._categories
                if category.get("supercategory") == "none" and category["name"] in parents
            }
            names = list(dict.fromkeys(name for id, name in self._names.items() if id not in placeholders - self._used))
            names.sort(key=lambda name: not is_background(name))
        return names if names and "background" in names[0].lower() else ["background", *names]

    def mask(self, index: int, labels: dict[str, int], data: DataConfig, ignored: Counter[str]) -> np.ndarray:
        name, image_id, height, width = self.images[index]
        if height * width > MOST_PIXELS:
            raise InputError(f"{self.path} gives {name} more than {MOST_PIXELS:,} pixels, the limit.")
        layers = []
        for shape in self._shapes[image_id]:
            try:
                category = self._names[shape["category_id"]]
                if category not in labels:
                    ignored[not_a_class(category)] += 1
                    continue
                covered = decode(shape["segmentation"] or [], height, width)
                if covered is None and data.boxes and shape["bbox"]:
                    covered = decode([box_outline(*shape["bbox"])], height, width)
            except Exception as error:  # pycocotools raises plain Exceptions.
                raise InputError(f"{self.path} has a bad annotation for {name}: {error!r}") from None
            if covered is None:
                ignored[BOXES] += 1
            elif shape["iscrowd"] and data.crowd == "ignore":
                ignored[CROWDS] += 1
                layers.append((IGNORED, covered))
            else:
                layers.append((labels[category], covered))
        return paint(layers, height, width)


def paint(layers: Iterable[tuple[int, np.ndarray]], height: int, width: int) -> np.ndarray:
    """Smaller objects lie over larger ones, and all of them over what is ignored."""
    labels = np.zeros((height, width), np.int16)
    for label, covered in sorted(layers, key=lambda layer: (layer[0] != IGNORED, -int(layer[1].sum()))):
        labels[covered] = label
    return labels


def box_outline(x: float, y: float, width: float, height: float) -> list[float]:
    return [x, y, x + width, y, x + width, y + height, x, y + height]


def decode(segmentation: Any, height: int, width: int) -> np.ndarray | None:
    if isinstance(segmentation, list):
        # pycocotools would read four numbers as a box.
        polygons = [polygon for polygon in segmentation if len(polygon) >= 6]
        if not polygons:
            return None
        # pycocotools walks each edge pixel by pixel, and would fill the memory on its way to a NaN.
        if not all((np.abs(np.asarray(polygon, float)) < _FURTHEST_POINT).all() for polygon in polygons):
            raise ValueError("a point is no number, or lies far outside the image")
        segmentation = rle.merge(rle.frPyObjects(polygons, height, width))
    elif list(segmentation["size"]) != [height, width]:
        raise ValueError(f"its size is {segmentation['size']}, and the image's is {[height, width]}")
    elif isinstance(segmentation["counts"], list):
        if min(segmentation["counts"]) < 0 or sum(segmentation["counts"]) > height * width:
            raise ValueError("its runs do not fit the image")
        segmentation = rle.frPyObjects(segmentation, height, width)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return np.asarray(rle.decode(segmentation), bool)
