"""Reads images with all their bands and their full bit depth, and applies their EXIF orientation."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageSequence

from raynpu.data.images.files.formats import PILLOW_SUFFIXES
from raynpu.data.images.files.headers import (
    MOST_PIXELS,
    Header,
    header_of_pixels,
    load_and_get_orientation,
    open_image,
    read_header,
    too_large,
)
from raynpu.data.images.files.nodata import Marks, find_absent, find_hidden
from raynpu.data.images.files.rasters import Window, open_raster, palette_of, read_bands, read_mask_band
from raynpu.data.images.schema import DataConfig
from raynpu.errors import InputError

if TYPE_CHECKING:
    from rasterio.io import DatasetReader

# The label of pixels that are neither trained on nor scored.
IGNORED = -1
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
    """A decoded, upright image."""

    pixels: Pixels
    # The EXIF orientation that it was stored in.
    orientation: int = 1
    # Where no band has data, if anywhere.
    missing: np.ndarray | None = None


def size_of(pixels: Pixels) -> tuple[int, int]:
    """Returns the height and the width."""
    return pixels.size[::-1] if isinstance(pixels, Image.Image) else (pixels.shape[0], pixels.shape[1])


@dataclass(frozen=True)
class ImageReader:
    """Reads images in the form that the `data` section gives the model, and refuses images of another kind."""

    data: DataConfig
    # A training image, to name beside one that differs.
    example: Path | None = None

    def read(self, path: Path, window: Window | None = None) -> Picture:
        if self.data.to_rgb and window is None:
            with open_image(path) as image:
                return _as_rgb(image, load_and_get_orientation(image))
        header = read_header(path)
        self.check(path, header)
        if header.needs_rasterio or window:
            if window is None and header.pixels > MOST_PIXELS:
                raise too_large(path)
            with open_raster(path) as raster:
                return self.from_raster(raster, header, window)
        with open_image(path) as image:
            return self._from_pillow(image, header)

    def from_raster(self, raster: DatasetReader, header: Header, window: Window | None) -> Picture:
        """Reads from a file that rasterio has open, and whose header has passed `check`."""
        stored = read_bands(raster, window)
        hidden = read_mask_band(raster, window)
        if (palette := palette_of(raster)) is None:
            return self.from_stored(stored, Marks(raster.nodatavals, hidden, header.has_alpha))
        colors = palette[stored[..., 0]]
        is_clear = (colors[..., 3:] == 0) | (stored == raster.nodata)
        return self.from_stored(colors[..., :3], Marks(hidden=is_clear if hidden is None else hidden | is_clear))

    def from_image(self, image: Image.Image) -> Picture:
        """Reads a Pillow image as its file would be read."""
        if self.data.to_rgb:
            return _as_rgb(image, load_and_get_orientation(image))
        header = header_of_pixels(image)
        self.check("The image", header)
        return self._from_pillow(image, header)

    def _from_pillow(self, image: Image.Image, header: Header) -> Picture:
        orientation = load_and_get_orientation(image)
        hidden = _transparent_color(image, orientation)
        if self.data.is_rgb and header.is_photo:
            image = upright(image.convert("RGBA" if header.has_alpha else "RGB"), orientation)
            if header.nodata is None and self.data.nodata is None and hidden is None and not header.has_alpha:
                return Picture(image, orientation)
            stored = np.asarray(image)
        else:
            stored = _stored_values(image, header, orientation)
        return self.from_stored(stored, Marks((header.nodata,), hidden, header.has_alpha), orientation)

    def from_stored(self, stored: np.ndarray, marks: Marks | None = None, orientation: int = 1) -> Picture:
        """Selects the model's bands and applies no-data marks.

        `stored` is [height, width, bands], and has passed `check`.
        """
        data = self.data
        marks = marks or Marks()
        if data.transparency == "ignored":
            marks = Marks(marks.tags)
        bands = [0, 0, 0] if data.is_rgb and stored.shape[2] < 3 else data.read_bands
        values = stored if bands == list(range(stored.shape[2])) else stored[..., bands]
        absent = find_absent(values, bands, marks, data)
        if (hidden := find_hidden(stored, bands, marks)) is not None:
            absent |= hidden
        missing = np.asarray(absent.all(2)) if absent.any() else None
        if not data.is_rgb:
            return Picture(np.where(absent, np.nan, values).astype(np.float32, order="C"), orientation, missing)
        if hidden is not None:
            # Whatever colour lies under a mask, it must not change the pixels next to it.
            values = values * ~hidden
        return Picture(Image.fromarray(np.ascontiguousarray(values)), orientation, missing)

    def check(self, name: Path | str, header: Header) -> None:
        """Raises InputError if the image's bands or pixel type are not those that the model takes."""
        data = self.data
        if header.frames > 1:
            raise InputError(f"{name} holds {header.frames} images. Save each as a file of its own.")
        if isinstance(data.bands, tuple):
            has_bands = header.bands >= max(data.bands)
        else:
            counts = (header.bands, header.bands - header.has_alpha)
            has_bands = data.band_count in counts or (data.is_rgb and header.is_photo)
        pixel_type = "uint8" if data.is_rgb else data.pixel_type
        if has_bands and pixel_type in (header.pixel_type, "any"):
            return
        bands = list(data.bands) if isinstance(data.bands, tuple) else data.band_count
        other = f", and {self.example} has {read_header(self.example)}" if self.example and self.example != name else ""
        raise InputError(
            f"{name} has {header}{other}. The model takes data.bands={bands} and data.pixel_type={pixel_type}. "
            + self._remedy(header, has_bands, has_type=pixel_type in (header.pixel_type, "any"))
        )

    def _remedy(self, header: Header, has_bands: bool, has_type: bool) -> str:
        count = self.data.band_count
        if header.bands < count and header.bands > 1:
            return "Give it images with all of those bands."
        settings = []
        remarks = []
        if not has_bands:
            bands = [1] * count if header.bands == 1 else range(1, count + 1)
            settings.append(f"data.bands=[{','.join(map(str, bands))}]")
            remarks.append("those are the bands to read")
        if not has_type:
            settings.append("data.pixel_type=any")
            remarks.append("its values mean the same")
        return f"Set {' '.join(settings)}, if {' and '.join(remarks)}."

    def scene_size(self, path: Path) -> tuple[int, int] | None:
        """Returns the size of a scene, an image so large that it is read by window. Otherwise returns None."""
        data = self.data
        if path.suffix.lower() in PILLOW_SUFFIXES or data.resize or data.augment.base_size:
            return None
        header = read_header(path)
        limit = _MOST_PIXELS_OF_A_WHOLE_SCENE if header.is_gdal_raster and not data.to_rgb else MOST_PIXELS
        return (header.height, header.width) if header.pixels > limit and header.pages == 1 else None


def tiles(size: tuple[int, int], side: int) -> list[Window]:
    """Returns windows of nearly equal size, at most `side` pixels a side, that cover a scene row by row."""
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


def _transparent_color(image: Image.Image, orientation: int) -> np.ndarray | None:
    """Returns where a palette entry or a PNG's transparent colour hides the image, [height, width, 1]."""
    if image.mode in ("RGBA", "LA") or not image.has_transparency_data:
        return None
    image = upright(image, orientation)
    if image.mode.startswith("I"):
        return np.asarray(np.asarray(image)[..., None] == image.info["transparency"])
    return np.asarray(np.asarray(image.convert("RGBA"))[..., 3:] == 0)


def _as_rgb(image: Image.Image, orientation: int) -> Picture:
    """Converts an image as `data.to_rgb` asks."""
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit values at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return Picture(upright(image.convert("RGB"), orientation), orientation)


def upright(image: Image.Image, orientation: int) -> Image.Image:
    """Rotates or mirrors the image as its EXIF orientation says."""
    return image.transpose(_EXIF_TRANSPOSES[orientation]) if orientation in _EXIF_TRANSPOSES else image


def align_labels(labels: np.ndarray, picture: Picture, exif: str, names: tuple[Path, Path]) -> np.ndarray:
    """Returns the labels in the upright image's orientation, with IGNORED where the image has no data.

    `names` are the paths of the image and of its labels, for error messages.
    """
    size = size_of(picture.pixels)
    orientation = picture.orientation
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
