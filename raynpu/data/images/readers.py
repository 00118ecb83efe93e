"""Reads images and masks in their common formats, into upright RGB and class indices."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from raynpu.errors import InputError

IGNORED = -1
MOST_PIXELS = 80_000_000
IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".gif"})
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF")
_UNKNOWN = -2
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def image_files(folder: Path) -> list[Path]:
    """At any depth, in a fixed order, without hidden files and folders."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.")
    found = (path for path in folder.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    return sorted(path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Image.Image, int]]:
    """The image as stored, and the EXIF orientation that is still to be applied."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            yield image, image.getexif().get(ExifTags.Base.Orientation, 1)
    except Image.DecompressionBombError:
        raise InputError(f"{path} has more than {MOST_PIXELS:,} pixels, the limit. Cut it into tiles.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not a readable image: {error}") from None


def read_image(path: Path) -> tuple[Image.Image, int]:
    """Upright RGB, and the orientation that it was stored in."""
    with _opened(path) as (image, orientation):
        if image.mode.startswith("I"):
            # Pillow would clip 16-bit values at 255.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return _upright(image.convert("RGB"), orientation), orientation


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_EXIF_TRANSPOSES[orientation]) if orientation in _EXIF_TRANSPOSES else image


def aligned(
    labels: np.ndarray, image: Image.Image, orientation: int, exif: str, names: tuple[Path, Path]
) -> np.ndarray:
    """Labels that have no orientation of their own, laid over the upright image."""
    if orientation in _EXIF_TRANSPOSES:
        turned = np.asarray(_upright(Image.fromarray(labels.astype(np.int32)), orientation), labels.dtype)
        if exif == "auto" and turned.shape == labels.shape:
            raise InputError(
                f"{names[0]} has EXIF orientation {orientation}, and its mask fits it both ways. Set data.exif=upright "
                "if the masks were drawn on the images as viewers show them, or data.exif=stored if not."
            )
        if exif == "stored" or (exif == "auto" and turned.shape == image.size[::-1]):
            labels = turned
    if labels.shape != image.size[::-1]:
        height, width = labels.shape
        raise InputError(f"{names[1]} is {width}x{height}, and its image {names[0]} is {image.width}x{image.height}.")
    return labels


@dataclass(frozen=True)
class MaskReader:
    classes: int
    ignore_index: int | None
    label_map: dict[int, int]
    colors: list[tuple[int, int, int]] | None

    def read(self, path: Path) -> tuple[np.ndarray, bool]:
        """Class indices with IGNORED, and whether the file states its own orientation."""
        if path.suffix.lower() == ".mat":
            return self.decode(_sbd_labels(path), path), False
        with _opened(path) as (mask, orientation):
            if mask.format == "JPEG":
                raise InputError(f"{path} is a JPEG, whose compression changes labels. Masks must be PNG or the like.")
            stored = np.asarray(_upright(mask, orientation))
        if stored.ndim == 2:
            return self.decode(stored.astype(np.int64), path), orientation != 1
        return self._from_channels(stored, path), orientation != 1

    def decode(self, stored: np.ndarray, path: Path) -> np.ndarray:
        labels = self._table[np.where((stored >= 0) & (stored < 65536), stored, 65536)]
        if labels.min() == _UNKNOWN:
            value = stored[labels == _UNKNOWN][0]
            raise InputError(
                f"{path} holds label {value}, beyond the {self.classes} classes. Raise data.classes, set "
                f"data.ignore_index={value}, or give it a class with data.label_map."
            )
        return labels

    @cached_property
    def _table(self) -> np.ndarray:
        table = np.full(65537, _UNKNOWN, np.int16)
        unmapped = {label: label for label in [*range(self.classes), self.ignore_index or 0]}
        for stored, label in (unmapped | self.label_map).items():
            if not 0 <= stored < 65536:
                continue
            if label in (self.ignore_index, IGNORED):
                table[stored] = IGNORED
            elif 0 <= label < self.classes:
                table[stored] = label
        return table

    def _from_channels(self, stored: np.ndarray, path: Path) -> np.ndarray:
        if stored.shape[2] == 2 or (not self.colors and (stored[..., :3] == stored[..., :1]).all()):
            return self.decode(stored[..., 0], path)
        if not self.colors:
            raise InputError(f"{path} is an RGB mask. List the classes' colours in data.colors.")
        packed = stored[..., :3].astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)
        labels = np.full(packed.shape, _UNKNOWN, np.int16)
        for label, (red, green, blue) in enumerate(self.colors):
            is_ignored = label >= self.classes or label == self.ignore_index
            labels[packed == (red << 16 | green << 8 | blue)] = IGNORED if is_ignored else label
        if labels.min() == _UNKNOWN:
            raise InputError(
                f"{path} holds the colour {stored[labels == _UNKNOWN][0, :3].tolist()}, which data.colors lacks."
            )
        return labels


def _sbd_labels(path: Path) -> np.ndarray:
    from scipy.io import loadmat, matlab

    try:
        return np.asarray(loadmat(path, simplify_cells=True)["GTcls"]["Segmentation"])
    except (OSError, ValueError, KeyError, TypeError, matlab.MatReadError) as error:
        raise InputError(f"{path} is not an SBD class mask: {error!r}") from None
