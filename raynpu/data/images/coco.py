"""COCO instance annotations as semantic masks."""

import json
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as rle

from raynpu.data.images.readers import IGNORED, MOST_PIXELS
from raynpu.errors import InputError


class Annotations:
    def __init__(self, path: Path, wanted: list[str] | None) -> None:
        """`wanted` chooses and orders the classes by name; its first is the background."""
        self.path = path
        self._shapes: defaultdict[Any, list[dict[str, Any]]] = defaultdict(list)
        try:
            content = json.loads(path.read_bytes())
            self.images = [
                (image["file_name"], image["id"], image["height"], image["width"]) for image in content["images"]
            ]
            categories = {category["id"]: category["name"] for category in content["categories"]}
            for annotation in content["annotations"]:
                self._shapes[annotation["image_id"]].append(
                    {key: annotation.get(key) for key in ("category_id", "segmentation", "iscrowd")}
                )
            names = [name for _, name in sorted(categories.items())]
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{path} is not a COCO instances file: {error!r}") from None
        if wanted:
            self.classes = wanted
        elif names and "background" in names[0].lower():
            self.classes = names
        else:
            self.classes = ["background", *names]
        if unknown := [name for name in self.classes[1:] if name not in names]:
            raise InputError(f"data.classes names {unknown[0]!r}, which is no category of {path}.")
        self._labels = {
            id: self.classes.index(name) if name in self.classes else None for id, name in categories.items()
        }

    def mask(self, index: int) -> np.ndarray:
        """Smaller objects lie over larger ones. A crowd's pixels are ignored, unless a single object covers them."""
        name, image_id, height, width = self.images[index]
        if height * width > MOST_PIXELS:
            raise InputError(f"{self.path} gives {name} more than {MOST_PIXELS:,} pixels, the limit.")
        layers = []
        for shape in self._shapes[image_id]:
            try:
                label = self._labels[shape["category_id"]]
                if label is not None and (covered := _decode(shape["segmentation"], height, width)) is not None:
                    layers.append(
                        (not shape["iscrowd"], -int(covered.sum()), IGNORED if shape["iscrowd"] else label, covered)
                    )
            except Exception as error:  # pycocotools raises plain Exceptions.
                raise InputError(f"{self.path} has a bad annotation for {name}: {error!r}") from None
        labels = np.zeros((height, width), np.int16)
        for _, _, label, covered in sorted(layers, key=lambda layer: layer[:2]):
            labels[covered] = label
        return labels


def _decode(segmentation: Any, height: int, width: int) -> np.ndarray | None:
    if isinstance(segmentation, list):
        # pycocotools would read four numbers as a box.
        polygons = [polygon for polygon in segmentation if len(polygon) >= 6]
        if not polygons:
            return None
        segmentation = rle.merge(rle.frPyObjects(polygons, height, width))
    elif list(segmentation["size"]) != [height, width]:
        raise ValueError(f"its size is {segmentation['size']}, and the image's is {[height, width]}")
    elif isinstance(segmentation["counts"], list):
        segmentation = rle.frPyObjects(segmentation, height, width)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return np.asarray(rle.decode(segmentation), bool)
