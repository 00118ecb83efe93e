"""Predicts a scene window by window, and writes masks that keep their image's place on the map."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from raynpu.commands.predictor import Predictor
from raynpu.data.images.headers import read_header
from raynpu.data.images.rasters import Window, gdal, open_raster, read_bands
from raynpu.data.images.readers import IGNORED, size_of
from raynpu.tasks.segmentation import pictures

# The model sees a margin around each window, so that no seam shows. The side is whole blocks of the mask's file.
_SIDE, _MARGIN, _BLOCK = 768, 64, 256
_WIDEST_OVERLAY = 4096


def windows(predictor: Predictor, path: Path) -> Iterator[tuple[Window, np.ndarray, Image.Image]]:
    """Each one's place, labels and look."""
    header = read_header(path)
    predictor.reader.check(path, header)
    with open_raster(path) as raster:
        for top in range(0, header.height, _SIDE):
            for left in range(0, header.width, _SIDE):
                rows, seen_rows, own_rows = _spans(top, header.height)
                columns, seen_columns, own_columns = _spans(left, header.width)
                picture = predictor.reader.from_stored(read_bands(raster, (seen_rows, seen_columns)), header.nodata)
                is_empty = picture.missing is not None and picture.missing.all()
                labels = np.full(size_of(picture.pixels), IGNORED) if is_empty else predictor.labels(picture)
                look = pictures.visible(picture.pixels, predictor.task.config.data)
                box = own_columns.start, own_rows.start, own_columns.stop, own_rows.stop
                yield (rows, columns), labels[own_rows, own_columns], look.crop(box)


def _spans(start: int, side: int) -> tuple[slice, slice, slice]:
    """Along one side: the window, what the model sees for it, and the window within that."""
    stop, first = min(start + _SIDE, side), max(start - _MARGIN, 0)
    return slice(start, stop), slice(first, min(stop + _MARGIN, side)), slice(start - first, stop - first)


def write_scene(predictor: Predictor, path: Path, size: tuple[int, int], mask: Path, overlay: Path) -> None:
    """The overlay is reduced to a size that opens."""
    colors, factor = predictor.task.layout.colors, 1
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
    dtype, draft = np.dtype("uint8" if len(colors) <= 255 else "uint16"), path.with_name(f".{path.name}")
    with open_raster(image) as raster:
        points, their_crs = raster.gcps
        place = {"gcps": points, "crs": their_crs} if points else {"transform": raster.transform, "crs": raster.crs}
        place |= {"height": raster.height, "width": raster.width, "rpcs": raster.rpcs}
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
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)
