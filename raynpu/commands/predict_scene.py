"""Predicts a large scene window by window, and writes masks as GeoTIFFs with their image's georeference."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from raynpu.commands.predictor import Predictor
from raynpu.data.images.files.headers import read_header
from raynpu.data.images.files.rasters import Window, gdal, open_raster
from raynpu.data.images.files.readers import IGNORED, size_of
from raynpu.tasks.segmentation import pictures

if TYPE_CHECKING:
    from rasterio.io import DatasetReader

# The model sees a margin around each window, so that no seam shows. The side is a multiple of the GeoTIFF's block.
_SIDE = 768
_MARGIN = 64
_BLOCK = 256
_MAX_OVERLAY_SIDE = 4096


def predict_windows(predictor: Predictor, path: Path) -> Iterator[tuple[Window, np.ndarray, Image.Image]]:
    """Yields each window's position, its labels, and its pixels as an RGB image."""
    header = read_header(path)
    with open_raster(path) as raster:
        for top in range(0, header.height, _SIDE):
            for left in range(0, header.width, _SIDE):
                rows, seen_rows, own_rows = _spans(top, header.height)
                columns, seen_columns, own_columns = _spans(left, header.width)
                picture = predictor.reader.from_raster(raster, header, (seen_rows, seen_columns))
                is_empty = picture.missing is not None and picture.missing.all()
                labels = np.full(size_of(picture.pixels), IGNORED) if is_empty else predictor.labels(picture)
                rgb = pictures.to_rgb_image(picture.pixels, predictor.task.config.data)
                box = own_columns.start, own_rows.start, own_columns.stop, own_rows.stop
                yield (rows, columns), labels[own_rows, own_columns], rgb.crop(box)


def _spans(start: int, side: int) -> tuple[slice, slice, slice]:
    """Returns three slices along one axis: the window, the window with its margin, and the first within the second."""
    stop = min(start + _SIDE, side)
    first = max(start - _MARGIN, 0)
    return slice(start, stop), slice(first, min(stop + _MARGIN, side)), slice(start - first, stop - first)


def write_scene(predictor: Predictor, path: Path, size: tuple[int, int], mask: Path, overlay: Path) -> None:
    """Writes a scene's mask at full size, and its overlay scaled down to a size that a viewer can open."""
    colors = predictor.task.layout.colors
    factor = 1
    while max(size) > factor * _MAX_OVERLAY_SIDE and factor < _BLOCK:
        factor *= 2
    reduced = Image.new("RGB", (-(-size[1] // factor), -(-size[0] // factor)))
    with geotiff_mask_writer(path, mask, colors) as write:
        for (rows, columns), labels, rgb in predict_windows(predictor, path):
            write(labels, (rows, columns))
            small = pictures.overlay(rgb.reduce(factor), labels[::factor, ::factor], colors)
            reduced.paste(small, (columns.start // factor, rows.start // factor))
    reduced.save(overlay)


@contextmanager
def geotiff_mask_writer(image: Path, path: Path, colors: pictures.Colors) -> Iterator[Callable[..., None]]:
    """Yields `write(labels, window=None)`, which writes to a mask with the georeference of `image`.

    The file appears at `path` only once it is complete.
    """
    dtype = np.dtype("uint8" if len(colors) <= 255 else "uint16")
    draft = path.with_name(f".{path.name}")
    sidecar = Path(f"{draft}.aux.xml")
    with open_raster(image) as raster:
        place = {"height": raster.height, "width": raster.width, **_georeference_of(raster)}
    form = {"driver": "GTiff", "count": 1, "dtype": dtype.name, "nodata": np.iinfo(dtype).max, "compress": "deflate"}
    form |= {"tiled": True, "blockxsize": _BLOCK, "blockysize": _BLOCK, "bigtiff": "if_safer"}
    try:
        with gdal(image) as rasterio:
            with warnings.catch_warnings(action="ignore"):
                mask = rasterio.open(draft.absolute(), "w", **form, **place)
            with mask:
                mask.write_colormap(1, dict(enumerate(colors)))
                yield lambda labels, window=None: mask.write(
                    labels.astype(dtype), 1, window=window and tuple((part.start, part.stop) for part in window)
                )
        # GDAL keeps a reference system that a GeoTIFF cannot hold in a file beside it.
        if sidecar.exists():
            sidecar.rename(f"{path}.aux.xml")
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)
        sidecar.unlink(missing_ok=True)


def _georeference_of(raster: DatasetReader) -> dict[str, object]:
    """Returns rasterio's arguments for the same georeference. A GeoTIFF has a transform or control points, not both."""
    from rasterio.crs import CRS

    points, their_crs = raster.gcps
    if not raster.transform.is_identity:
        return {"transform": raster.transform, "crs": raster.crs, "rpcs": raster.rpcs}
    if points:
        return {"gcps": points, "crs": their_crs or CRS(), "rpcs": raster.rpcs}
    return {"crs": raster.crs, "rpcs": raster.rpcs}
