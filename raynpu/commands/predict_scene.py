"""Predicts a scene window by window, and writes masks that keep their image's place on the map."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from raynpu.commands.predictor import Predictor
from raynpu.data.images.files.headers import read_header
from raynpu.data.images.files.rasters import Window, gdal, open_raster
from raynpu.data.images.files.readers import IGNORED, size_of
from raynpu.tasks.segmentation import pictures

# The model sees a margin around each window, so that no seam shows. The side is whole blocks of the mask's file.
_SIDE = 768
_MARGIN = 64
_BLOCK = 256
_WIDEST_OVERLAY = 4096


def windows(predictor: Predictor, path: Path) -> Iterator[tuple[Window, np.ndarray, Image.Image]]:
    """Each one's place, labels and look."""
    header = read_header(path)
    with open_raster(path) as raster:
        for top in range(0, header.height, _SIDE):
            for left in range(0, header.width, _SIDE):
                rows, seen_rows, own_rows = _spans(top, header.height)
                columns, seen_columns, own_columns = _spans(left, header.width)
                picture = predictor.reader.from_raster(raster, header, (seen_rows, seen_columns))
                is_empty = picture.missing is not None and picture.missing.all()
                labels = np.full(size_of(picture.pixels), IGNORED) if is_empty else predictor.labels(picture)
                look = pictures.visible(picture.pixels, predictor.task.config.data)
                box = own_columns.start, own_rows.start, own_columns.stop, own_rows.stop
                yield (rows, columns), labels[own_rows, own_columns], look.crop(box)


def _spans(start: int, side: int) -> tuple[slice, slice, slice]:
    """Along one side: the window, what the model sees for it, and the window within that."""
    stop = min(start + _SIDE, side)
    first = max(start - _MARGIN, 0)
    return slice(start, stop), slice(first, min(stop + _MARGIN, side)), slice(start - first, stop - first)


def write_scene(predictor: Predictor, path: Path, size: tuple[int, int], mask: Path, overlay: Path) -> None:
    """The overlay is reduced to a size that opens."""
    colors = predictor.task.layout.colors
    factor = 1
    while max(size) > factor * _WIDEST_OVERLAY and factor < _BLOCK:
        factor *= 2
    reduced = Image.new("RGB", (-(-size[1] // factor), -(-size[0] // factor)))
    with mask_on_map(path, mask, colors) as write:
        for (rows, columns), labels, look in windows(predictor, path):
            write(labels, (rows, columns))
            small = pictures.overlay(look.reduce(factor), labels[::factor, ::factor], colors)
            reduced.paste(small, (columns.start // factor, rows.start // factor))
    reduced.save(overlay)


@contextmanager
def mask_on_map(image: Path, path: Path, colors: pictures.Colors) -> Iterator[Any]:
    """Gives a function that writes labels to a window. A mask that is not complete never gets its name."""
    dtype = np.dtype("uint8" if len(colors) <= 255 else "uint16")
    draft = path.with_name(f".{path.name}")
    notes = Path(f"{draft}.aux.xml")
    with open_raster(image) as raster:
        place = {"height": raster.height, "width": raster.width, **_place_of(raster)}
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
        if notes.exists():
            notes.rename(f"{path}.aux.xml")
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)
        notes.unlink(missing_ok=True)


def _place_of(raster: Any) -> dict[str, Any]:
    """rasterio's arguments for a file in the same place. A GeoTIFF holds a transform or control points, not both."""
    from rasterio.crs import CRS

    points, their_crs = raster.gcps
    if not raster.transform.is_identity:
        return {"transform": raster.transform, "crs": raster.crs, "rpcs": raster.rpcs}
    if points:
        return {"gcps": points, "crs": their_crs or CRS(), "rpcs": raster.rpcs}
    return {"crs": raster.crs, "rpcs": raster.rpcs}
