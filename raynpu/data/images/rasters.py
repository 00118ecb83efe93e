"""Files that Pillow cannot read whole or in full depth, through rasterio."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raynpu.errors import InputError

# Rows and columns.
Window = tuple[slice, slice]
# GDAL would keep up to a twentieth of the host's memory, in each process.
_CACHE_BYTES = 256 * 2**20
# Its other drivers, such as VRT, follow paths and URLs in the file.
_DRIVERS = {b"II": "GTiff", b"MM": "GTiff", b"\x89P": "PNG", b"P5": "PNM", b"P6": "PNM"}


@contextmanager
def gdal(path: Path) -> Iterator[Any]:
    """rasterio itself, set up for work on that file."""
    try:
        import rasterio
    except ImportError:
        raise InputError(f"{path} can be read only with rasterio. Install it: pip install 'raynpu[geo]'") from None
    with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES, GDAL_DISABLE_READDIR_ON_OPEN="TRUE"):
        yield rasterio


@contextmanager
def open_raster(path: Path) -> Iterator[Any]:
    with gdal(path) as rasterio:
        try:
            with path.open("rb") as file:
                driver = _DRIVERS.get(file.read(2), "GTiff")
            with warnings.catch_warnings(action="ignore"):
                raster = rasterio.open(path.absolute(), driver=driver)
        except OSError as error:
            raise InputError(f"{path} is not a readable image: {error}") from None
        with raster:
            yield raster


def read_bands(raster: Any, window: Window | None, bands: list[int] | None = None) -> Any:
    """[height, width, bands], as stored."""
    ranges = window and tuple((part.start, part.stop) for part in window)
    try:
        return raster.read(bands, window=ranges).transpose(1, 2, 0)
    except OSError as error:
        raise InputError(f"{raster.name} is not a readable image: {error.__cause__ or error}") from None
