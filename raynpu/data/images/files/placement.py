"""Aligns a mask with its image by their map coordinates, where both are georeferenced."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from raynpu.data.images.files.headers import MOST_PIXELS, read_header
from raynpu.data.images.files.rasters import Window, files_of, gdal, open_raster
from raynpu.data.images.files.readers import IGNORED
from raynpu.data.images.notes import Notes
from raynpu.errors import InputError

if TYPE_CHECKING:
    from rasterio.crs import CRS

# Within this many pixels, two grids differ only by how their numbers were rounded.
_ROUNDING = 0.05
_UNCOVERED = -3
# GDAL warps only within some reference system. Where neither file names one, any will do.
_ANY_CRS = "EPSG:3857"

ReadMask = Callable[[Path, Notes, Window | None], tuple[np.ndarray, bool]]


@dataclass(frozen=True)
class _Grid:
    path: Path
    height: int
    width: int
    crs: CRS | None
    # From columns and rows to coordinates. None where the place is given only by `control`.
    transform: Any
    # The ground control points and the RPCs.
    control: tuple[object, ...]


def is_on_another_grid(image: Path, mask: Path) -> bool:
    """Whether both files are georeferenced, and their pixel grids differ."""
    files = [file for path in (image, mask) for file in files_of(path) if file.exists()]
    return _differ(image, mask, tuple((file, file.stat().st_mtime_ns) for file in files))


@lru_cache(maxsize=2**16)
def _differ(image: Path, mask: Path, stamps: object) -> bool:
    """Caches the comparison, which takes as long as reading a small pair. `stamps` only invalidates the cache."""
    return _differing_grids(image, mask) is not None


def read_on_image_grid(
    read: ReadMask, image: Path, mask: Path, notes: Notes, window: Window | None
) -> tuple[np.ndarray, bool]:
    """Reads a mask with `read`, and resamples it to the pixel grid of the image or of its window.

    Returns the labels, with IGNORED beyond the mask, and whether they are known to be upright.
    """
    if not is_on_another_grid(image, mask) or (grids := _differing_grids(image, mask)) is None:
        return read(mask, notes, window)
    own, other = grids
    rows, columns = window or (slice(0, own.height), slice(0, own.width))
    labels = np.full((rows.stop - rows.start, columns.stop - columns.start), _UNCOVERED, np.int16)
    with gdal(mask):
        from rasterio import Affine, warp

        if part := _part_under(own, (rows, columns), other):
            warp.reproject(
                read(mask, notes, part)[0].astype(np.int16),
                labels,
                src_transform=other.transform @ Affine.translation(part[1].start, part[0].start),
                src_crs=other.crs or own.crs or _ANY_CRS,
                dst_transform=own.transform @ Affine.translation(columns.start, rows.start),
                dst_crs=own.crs or other.crs or _ANY_CRS,
                init_dest_nodata=False,
                resampling=warp.Resampling.nearest,
            )
        is_uncovered = labels == _UNCOVERED
        # One tile of a scene may well lie beyond the mask.
        if is_uncovered.all() and not (window and _part_under(own, (slice(0, own.height), slice(0, own.width)), other)):
            raise InputError(
                f"By its coordinates, {mask} covers no part of its image {image}. If it belongs to that image pixel "
                "for pixel, save it without coordinates, as a PNG."
            )
    if is_uncovered.any():
        notes.leave_out("pixels_beyond_masks", f"{mask} covers only a part of {image}", int(is_uncovered.sum()))
    return np.where(is_uncovered, np.int16(IGNORED), labels), True


def _differing_grids(image: Path, mask: Path) -> tuple[_Grid, _Grid] | None:
    if mask.suffix.lower() == ".mat" or not (
        read_header(mask).is_georeferenced and read_header(image).is_georeferenced
    ):
        return None
    own = _grid_of(image)
    other = _grid_of(mask)
    if own is None or other is None:
        return None
    if own.transform is not None and other.transform is not None:
        return None if _are_alike(own, other) else (own, other)
    if own.control != other.control:
        raise InputError(
            f"{mask} and its image {image} are placed differently, one of them by control points or RPCs. Warp both "
            "to a map with gdalwarp. If they belong together pixel for pixel, save the mask without coordinates, as "
            "a PNG."
        )
    return None


def _grid_of(path: Path) -> _Grid | None:
    with open_raster(path) as raster:
        points = [(point.row, point.col, point.x, point.y) for point in raster.gcps[0]]
        transform = None if raster.transform.is_identity or raster.transform.is_degenerate else raster.transform
        if transform is None and not points and not raster.rpcs:
            return None
        control = (points, raster.rpcs and raster.rpcs.to_gdal())
        return _Grid(path, raster.height, raster.width, raster.crs, transform, control)


def _are_alike(own: _Grid, other: _Grid) -> bool:
    if (own.height, own.width) != (other.height, other.width) or _differ_in_crs(own, other):
        return False
    to_other = ~other.transform @ own.transform
    corners = [(0, 0), (own.width, 0), (0, own.height)]
    return all(math.dist(to_other @ corner, corner) < _ROUNDING for corner in corners)


def _differ_in_crs(own: _Grid, other: _Grid) -> bool:
    """Whether both name a reference system, and these differ. A world file names none, and so fits any."""
    return bool(own.crs and other.crs and own.crs != other.crs)


def _part_under(own: _Grid, window: Window, other: _Grid) -> Window | None:
    """Returns the window of `other` that covers the `window` of `own`, or None if they do not overlap."""
    from rasterio import warp

    # A grid of points, since straight edges bend in another reference system.
    rows, columns = (part.ravel() for part in np.meshgrid(*(np.linspace(side.start, side.stop, 17) for side in window)))
    places = own.transform @ (columns, rows)
    if _differ_in_crs(own, other):
        try:
            places = tuple(np.array(each) for each in warp.transform(own.crs, other.crs, *places))
        except Exception as error:  # rasterio does not export the class of PROJ's errors.
            raise InputError(
                f"The coordinates of {other.path} cannot be converted to those of its image {own.path}: {error}"
            ) from None
    columns, rows = ~other.transform @ places
    if not np.isfinite([rows, columns]).all():
        return None
    down, across = (
        slice(max(math.floor(ends.min()) - 1, 0), min(math.ceil(ends.max()) + 1, side))
        for ends, side in ((rows, other.height), (columns, other.width))
    )
    if down.start >= down.stop or across.start >= across.stop:
        return None
    if (down.stop - down.start) * (across.stop - across.start) > MOST_PIXELS:
        raise InputError(
            f"{other.path} has more than {MOST_PIXELS:,} pixels under its image {own.path}. Bring it to the image's "
            "resolution with gdalwarp."
        )
    return down, across
