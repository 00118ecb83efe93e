"""Reads images with all their bands and levels, upright."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence

from raynpu.data.images.headers import (
    MOST_PIXELS,
    TIFF_SUFFIXES,
    Header,
    header_of_pixels,
    loaded,
    open_image,
    read_header,
    too_large,
)
from raynpu.data.images.rasters import Window, open_raster, read_bands
from raynpu.data.images.schema import DataConfig
from raynpu.errors import InputError

IGNORED = -1
# No measurement is this large, and tools write float32's limit for no data without always saying so.
LARGEST_VALUE = 1e30
_MOST_PIXELS_OF_A_WHOLE_SCENE = 4096 * 4096
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow's RGB image, or float32 values as stored, [height, width, bands], with NaN where there is no data.
Pixels = Image.Image | np.ndarray


@dataclass(frozen=True)
class Picture:
    pixels: Pixels
    # The EXIF orientation that it was stored in.
    orientation: int = 1
    # Where no band has data, if anywhere.
    missing: np.ndarray | None = None


def size_of(pixels: Pixels) -> tuple[int, int]:
    """Height and width."""
    return pixels.size[::-1] if isinstance(pixels, Image.Image) else (pixels.shape[0], pixels.shape[1])


@dataclass(frozen=True)
class ImageReader:
    data: DataConfig
    # A training image, to name beside one that differs.
    example: Path | None = None

    def read(self, path: Path, window: Window | None = None) -> Picture:
        if self.data.legacy_reading and window is None:
            with open_image(path) as image:
                return _as_rgb(image, loaded(image))
        header = read_header(path)
        self.check(path, header)
        if header.needs_rasterio or window:
            if window is None and header.pixels > MOST_PIXELS:
                raise too_large(path)
            with open_raster(path) as raster:
                return self.from_stored(read_bands(raster, window), header.nodata)
        with open_image(path) as image:
            orientation = loaded(image)
            if self.data.is_rgb and header.is_photo:
                rgb = upright(image.convert("RGB"), orientation)
                if header.nodata is None and self.data.nodata is None:
                    return Picture(rgb, orientation)
                stored = np.asarray(rgb)
            else:
                stored = _stored_values(image, header, orientation)
        return self.from_stored(stored, header.nodata, orientation)

    def from_image(self, image: Image.Image) -> Picture:
        """As its file would be read."""
        orientation, header = loaded(image), header_of_pixels(image)
        if self.data.legacy_reading:
            return _as_rgb(image, orientation)
        self.check("The image", header)
        if self.data.is_rgb:
            image = image.convert("RGB")
        return self.from_stored(_stored_values(image, header, orientation), None, orientation)

    def from_stored(self, stored: np.ndarray, nodata: float | None = None, orientation: int = 1) -> Picture:
        """`stored` is [height, width, bands], and has passed `check`."""
        data = self.data
        if data.is_rgb:
            stored = stored[..., :3] if stored.shape[2] >= 3 else stored[..., :1].repeat(3, 2)
        elif isinstance(data.bands, tuple):
            stored = stored[..., [band - 1 for band in data.bands]]
        is_float = stored.dtype.kind == "f"
        absent = ~(np.abs(stored) < LARGEST_VALUE) if is_float else np.zeros(stored.shape, bool)
        for value in (nodata, data.nodata):
            if value is not None and abs(value) < LARGEST_VALUE:
                absent |= stored == value
        missing = np.asarray(absent.all(2)) if absent.any() else None
        if data.is_rgb:
            return Picture(Image.fromarray(np.ascontiguousarray(stored)), orientation, missing)
        return Picture(np.where(absent, np.nan, stored).astype(np.float32, order="C"), orientation, missing)

    def check(self, name: Path | str, header: Header) -> None:
        data = self.data
        if isinstance(data.bands, tuple):
            has_bands = header.bands >= max(data.bands)
        else:
            has_bands = header.bands == data.band_count or (data.is_rgb and header.is_photo)
        pixel_type = "uint8" if data.is_rgb else data.pixel_type
        if has_bands and pixel_type in (header.pixel_type, "any"):
            return
        bands = list(data.bands) if isinstance(data.bands, tuple) else data.band_count
        other = f", and {self.example} has {read_header(self.example)}" if self.example and self.example != name else ""
        advice = (
            "If its values do mean the same, set data.pixel_type=any."
            if has_bands
            else "To read some of an image's bands, list them, as in data.bands=[1,2,3]."
        )
        raise InputError(
            f"{name} has {header}{other}. The model takes data.bands={bands} and data.pixel_type={pixel_type}. {advice}"
        )

    def scene_size(self, path: Path) -> tuple[int, int] | None:
        """The size of an image that is read by window."""
        data = self.data
        if path.suffix.lower() not in TIFF_SUFFIXES or data.resize or data.augment.base_size:
            return None
        header = read_header(path)
        is_survey = (header.is_on_a_map or header.needs_rasterio) and not data.legacy_reading
        limit = _MOST_PIXELS_OF_A_WHOLE_SCENE if is_survey else MOST_PIXELS
        return (header.height, header.width) if header.pixels > limit and header.pages == 1 else None


def tiles(size: tuple[int, int], side: int) -> list[Window]:
    """Windows of nearly equal size, up to `side`, that cover a scene row by row."""
    edges = (np.linspace(0, length, -(-length // side) + 1).round().astype(int).tolist() for length in size)
    rows, columns = ([slice(*ends) for ends in pairwise(each)] for each in edges)
    return list(product(rows, columns))


def _stored_values(image: Image.Image, header: Header, orientation: int) -> np.ndarray:
    if header.pages > 1:
        kind = image.size, image.mode
        return np.dstack([np.array(page) for page in ImageSequence.Iterator(image) if (page.size, page.mode) == kind])
    if image.mode in ("P", "1"):
        image = image.convert("RGB" if image.mode == "P" else "L")
    return np.atleast_3d(np.asarray(upright(image, orientation)))


def _as_rgb(image: Image.Image, orientation: int) -> Picture:
    """For `data.legacy_reading`."""
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit values at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return Picture(upright(image.convert("RGB"), orientation), orientation)


def upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_EXIF_TRANSPOSES[orientation]) if orientation in _EXIF_TRANSPOSES else image


def aligned(labels: np.ndarray, picture: Picture, exif: str, names: tuple[Path, Path]) -> np.ndarray:
    """The labels laid over the upright image, and ignored where that has no data."""
    size, orientation = size_of(picture.pixels), picture.orientation
    if orientation in _EXIF_TRANSPOSES and exif != "upright":
        turned = np.asarray(upright(Image.fromarray(labels.astype(np.int32)), orientation), labels.dtype)
        if exif == "auto" and turned.shape == labels.shape:
            raise InputError(
                f"{names[0]} has EXIF orientation {orientation}, and its mask fits it both ways. Set data.exif=upright "
                "if the masks were drawn on the images as viewers show them, or data.exif=stored if not."
            )
        if exif == "stored" or turned.shape == size:
            labels = turned
    check_same_size(size, labels.shape, names)
    return labels if picture.missing is None else np.where(picture.missing, np.int16(IGNORED), labels)


def check_same_size(image: tuple[int, ...], mask: tuple[int, ...], names: tuple[Path, Path]) -> None:
    if image != mask:
        raise InputError(f"{names[1]} is {mask[1]}x{mask[0]}, and its image {names[0]} is {image[1]}x{image[0]}.")
