"""labelme's JSON files, one for each image."""

from __future__ import annotations

import base64
import io
import json
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from PIL import Image, ImageDraw

from raynpu.config.paths import cache_folder
from raynpu.data.images.class_names import check_spelling, is_background
from raynpu.data.images.coco import not_a_class
from raynpu.data.images.folders import find_files, stem_in
from raynpu.data.images.headers import MOST_PIXELS
from raynpu.data.images.readers import IGNORED
from raynpu.errors import InputError
from raynpu.storage import Location

BACKGROUND, _VOID = "_background_", "__ignore__"
_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_MALFORMED = (OSError, ValueError, KeyError, IndexError, TypeError, AttributeError, OverflowError, RecursionError)


@dataclass(frozen=True)
class Drawing:
    name: str
    path: Path
    image: Path
    # Height and width, which early versions did not write.
    size: tuple[int, int] | None
    shapes: list[dict[str, Any]]

    def mask(self, size: tuple[int, int], labels: dict[str, int], ignored: Counter[str]) -> np.ndarray:
        """Later shapes lie over earlier ones, as in labelme."""
        height, width = self.size or size
        canvas = Image.new("I", (width, height))
        for shape in self.shapes:
            name = shape["label"]
            label = IGNORED if name == _VOID else labels.get(name, 0 if is_background(name) else None)
            if not _has_area(shape):
                ignored["points and lines, which have no area"] += 1
            elif label is None:
                ignored[not_a_class(name)] += 1
            else:
                try:
                    _draw(canvas, shape, label)
                except _MALFORMED as error:
                    raise InputError(f"{self.path} has a bad {shape['shape_type']} for {name!r}: {error}") from None
        return np.asarray(canvas, np.int16)


def read_drawings(images: Path, folder: Path, ignored: Counter[str]) -> list[Drawing]:
    beside: dict[str, list[Path]] = {}
    for path in find_files(images):
        beside.setdefault(stem_in(images, path), []).append(path)
    drawings = []
    for path in find_files(folder, {".json"}):
        name = stem_in(folder, path)
        try:
            content = json.loads(path.read_bytes())
            if not isinstance(content, dict) or "shapes" not in content:
                ignored["JSON files that are not labelme's"] += 1
                continue
            shapes = [
                shape
                | {"label": str(shape["label"]), "shape_type": shape.get("shape_type") or "polygon"}
                | {"points": list(shape["points"])}
                for shape in content["shapes"]
            ]
            if any(
                _has_area(shape) and given["label"] in (None, "")
                for shape, given in zip(shapes, content["shapes"], strict=True)
            ):
                raise ValueError("a shape has no label")
            height, width = content.get("imageHeight"), content.get("imageWidth")
            if height and width and height * width > MOST_PIXELS:
                raise ValueError(f"its image has more than {MOST_PIXELS:,} pixels, the limit")
            image = _image_of(path, content, beside.get(name, []))
            drawings.append(Drawing(name, path, image, (int(height), int(width)) if height and width else None, shapes))
        except _MALFORMED as error:
            raise InputError(f"{path} is not a readable labelme file: {error!r}") from None
    if not drawings:
        raise InputError(f"{folder} holds no labelme files.")
    labelled = {drawing.image for drawing in drawings}
    ignored["images without a JSON file"] += sum(path not in labelled for same in beside.values() for path in same)
    return drawings


def names_in(drawings: list[Drawing]) -> dict[str, Path]:
    """Each label of an area, with the first file that has it."""
    names: dict[str, Path] = {}
    for drawing in drawings:
        for shape in filter(_has_area, drawing.shapes):
            if shape["label"] != _VOID and not is_background(shape["label"]):
                names.setdefault(shape["label"], drawing.path)
    return names


def classes_of(drawings: list[Drawing]) -> list[str]:
    names = names_in(drawings)
    if not names:
        raise InputError(f"No labelme file, such as {drawings[0].path}, has a shape with an area.")
    check_spelling(dict(names))
    return [BACKGROUND, *sorted(names)]


def _image_of(path: Path, content: dict[str, Any], same_stem: list[Path]) -> Path:
    """Renaming both files leaves `imagePath` behind, so the stem comes first."""
    named = path.parent / str(content.get("imagePath")).replace("\\", "/")
    if len(same_stem) == 1:
        return same_stem[0]
    if found := next((each for each in same_stem if each.name == named.name), named if named.is_file() else None):
        return found
    if not content.get("imageData"):
        raise InputError(f"{path} has no image: {named} is missing.")
    embedded = base64.b64decode(content["imageData"])
    copy = cache_folder() / "labelme" / xxhash.xxh3_128_hexdigest(embedded)
    if not copy.exists():
        Location.parse(copy).write([embedded])
    return copy


def _has_area(shape: dict[str, Any]) -> bool:
    return shape["shape_type"] not in _WITHOUT_AREA and len(shape["points"]) >= 2 + (shape["shape_type"] == "polygon")


def _draw(canvas: Image.Image, shape: dict[str, Any], label: int) -> None:
    kind, points = shape["shape_type"], [(float(x), float(y)) for x, y in shape["points"]]
    xs, ys = zip(*points, strict=True)
    if not all(abs(value) < 1e7 for value in xs + ys):
        raise ValueError("a point lies far outside the image")
    draw = ImageDraw.Draw(canvas)
    if kind == "rectangle" and len(points) == 2:
        draw.rectangle((min(xs), min(ys), max(xs), max(ys)), label)
    elif kind in ("polygon", "rectangle", "oriented_rectangle", "rotation"):
        draw.polygon(points, label)
    elif kind == "circle":
        draw.circle(points[0], math.dist(*points), label)
    elif kind == "mask":
        with Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"]) as stored:
            covered = Image.fromarray(np.asarray(stored.convert("L")) > 0)
        canvas.paste(label, (int(min(xs)), int(min(ys))), covered)
    else:
        raise ValueError("raynpu does not know that kind of shape")
