"""What an image file holds, and so which library reads it without loss."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageSequence
from PIL.ExifTags import Base as Tag

from raynpu.data.images.rasters import open_raster
from raynpu.data.images.schema import MOST_BANDS
from raynpu.errors import InputError

MOST_PIXELS = 80_000_000
TIFF_SUFFIXES = (".tif", ".tiff")
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF")
_GDAL_NODATA, _GEO_TAGS = 42113, {33550, 33922, 34264, 34735}
_CMYK, _KINDS_OF_ALPHA = 5, ((1,), (2,))


@dataclass(frozen=True)
class Header:
    height: int
    width: int
    bands: int
    # "uint8", "integer" or "float".
    pixel_type: str
    # Whether it is 8-bit grey or colour, with or without transparency.
    is_photo: bool
    needs_rasterio: bool = False
    nodata: float | None = None
    is_on_a_map: bool = False
    # Above 1 where a TIFF keeps each band on a page.
    pages: int = 1

    @property
    def pixels(self) -> int:
        return self.height * self.width

    def __str__(self) -> str:
        return f"{self.bands} band{'s' * (self.bands > 1)} of {self.pixel_type} values"


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Nothing is decoded yet."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise too_large(path) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not a readable image: {error}") from None


def too_large(path: Path) -> InputError:
    return InputError(
        f"{path} has more than {MOST_PIXELS:,} pixels, the limit for an image that is read whole. A TIFF with a mask "
        "file is read by window, unless data.resize or data.augment.base_size is set."
    )


def loaded(image: Image.Image) -> int:
    """Decodes the image, and returns the EXIF orientation that is still to be applied."""
    image.load()
    return int(image.getexif().get(ExifTags.Base.Orientation, 1))


def read_header(path: Path) -> Header:
    try:
        with open_image(path) as image:
            header = _of_tiff(image) if image.format == "TIFF" else _of_other(image)
    except InputError:
        if path.suffix.lower() not in TIFF_SUFFIXES:
            raise
        header = None
    header = header or _of_raster(path)
    if header.bands > MOST_BANDS:
        raise InputError(f"{path} has {header.bands:,} bands, and the limit is {MOST_BANDS:,}.")
    return header


def _of_other(image: Any) -> Header | None:
    """Pillow would narrow 16-bit colour to 8 bits, and stretch a PGM's values."""
    stored_as: Any = image.tile[0].args if image.tile else ""
    if image.format == "PNG" and stored_as.endswith(";16B") and stored_as != "I;16B":
        return None
    if image.format == "PPM" and image.tile[0].codec_name == "ppm" and stored_as[1] > 255:
        return None
    return header_of_pixels(image)


def header_of_pixels(image: Image.Image) -> Header:
    pixel_type = _type_of_mode(image.mode)
    bands = 3 if image.mode == "P" else len(image.getbands())
    return Header(image.height, image.width, bands, pixel_type, pixel_type == "uint8")


def _of_tiff(image: Any) -> Header | None:
    tags, mode = dict(image.tag_v2), image.mode
    samples, bits = tags.get(Tag.SamplesPerPixel, 1), max(tags.get(Tag.BitsPerSample, (1,)))
    is_unsigned, extra = max(tags.get(Tag.SampleFormat, (1,))) == 1, tags.get(Tag.ExtraSamples, ())
    has_alpha = extra in _KINDS_OF_ALPHA or (not extra and mode == "RGBA")
    colours = 4 if tags.get(Tag.PhotometricInterpretation) == _CMYK else 3
    is_photo = bits <= 8 and is_unsigned and samples - has_alpha in (1, colours)
    # Pillow swaps the bytes of compressed big-endian values twice, unless they are unsigned.
    is_grey = samples == 1 and (bits == 16 or mode == "F") and (is_unsigned or image.tag_v2.prefix == b"II")
    if not is_photo and not is_grey:
        return None
    height, width, pages = image.height, image.width, 1
    if samples == 1 and mode != "P":
        # Overviews are smaller, and a transparency mask has another mode.
        pages = sum((page.size, page.mode) == ((width, height), mode) for page in ImageSequence.Iterator(image))
    return Header(
        height,
        width,
        3 if mode == "P" else samples * pages,
        _type_of_mode(mode),
        is_photo and pages == 1,
        nodata=float(tags[_GDAL_NODATA]) if _GDAL_NODATA in tags and mode != "P" else None,
        is_on_a_map=bool(tags.keys() & _GEO_TAGS),
        pages=pages,
    )


def _type_of_mode(mode: str) -> str:
    return "float" if mode == "F" else "integer" if mode.startswith("I") else "uint8"


def _of_raster(path: Path) -> Header:
    with open_raster(path) as raster:
        dtype = raster.dtypes[0]
        if dtype.startswith("complex"):
            raise InputError(f"{path} holds complex values. Save their magnitude and phase as bands.")
        colours = raster.count - (raster.colorinterp[-1].name == "alpha")
        return Header(
            raster.height,
            raster.width,
            raster.count,
            "uint8" if dtype == "uint8" else "float" if dtype.startswith("float") else "integer",
            is_photo=dtype == "uint8" and colours in (1, 3),
            needs_rasterio=True,
            nodata=raster.nodata,
            is_on_a_map=bool(raster.crs or raster.gcps[0]) or not raster.transform.is_identity,
        )
