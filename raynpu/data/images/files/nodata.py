"""Where an image has no data, from its own marks and from the config."""

from dataclasses import dataclass

import numpy as np

from raynpu.data.images.schema import DataConfig

# No measurement is this large, and tools write float32's limit for no data without always saying so.
LARGEST_VALUE = 1e30


@dataclass(frozen=True)
class Marks:
    """How an image itself says where it has no data."""

    # The no-data value of each band, or one for all.
    tags: tuple[float | None, ...] = (None,)
    # What a mask band or a transparent colour hides, [height, width, bands or 1].
    hidden: np.ndarray | None = None
    # Whether the last band is transparency.
    has_alpha: bool = False


def comparable_tag(tag: float | None) -> float | None:
    """A tag as a config can hold it. NaN and the limits of floats are all one, since each always means no data."""
    return tag if tag is None or abs(tag) < LARGEST_VALUE else LARGEST_VALUE


def find_hidden(stored: np.ndarray, bands: list[int], marks: Marks) -> np.ndarray | None:
    """Where a mask or transparency hides the bands that are read, which are counted from 0."""
    shape = (*stored.shape[:2], len(bands))
    hidden = None if marks.hidden is None else np.broadcast_to(marks.hidden, stored.shape)[..., bands]
    # An alpha band that the model reads holds data.
    if marks.has_alpha and stored.shape[2] - 1 not in bands:
        transparent = np.broadcast_to(stored[..., -1:] == 0, shape)
        return transparent if hidden is None else hidden | transparent
    return hidden


def find_absent(values: np.ndarray, bands: list[int], marks: Marks, data: DataConfig) -> np.ndarray:
    """Where the values of the bands that are read stand for no data."""
    absent = ~(np.abs(values) < LARGEST_VALUE) if values.dtype.kind == "f" else np.zeros(values.shape, bool)
    tags = [marks.tags[band] if len(marks.tags) > 1 else marks.tags[0] for band in bands]
    for index, tag in enumerate(tags):
        # An image with another tag than the training images' may well hold `data.nodata` as a measurement.
        stated = data.nodata if comparable_tag(tag) in (None, data.training_nodata) else None
        for value in (tag, stated):
            if value is not None and abs(value) < LARGEST_VALUE:
                absent[..., index] |= values[..., index] == value
    is_unmarked = tags == [None] * len(tags) and marks.hidden is None and not marks.has_alpha
    if is_unmarked and (fill := unmarked_fill(data)):
        is_fill = values == fill.value
        absent |= is_fill.all(2, keepdims=True) if fill.needs_all_bands else is_fill
    return absent


@dataclass(frozen=True)
class Fill:
    value: float
    needs_all_bands: bool


def unmarked_fill(data: DataConfig) -> Fill | None:
    """The training images' tag, as it holds for values that come without marks: only where it is no measurement."""
    value = data.training_nodata
    if not isinstance(value, float) or value == LARGEST_VALUE or data.is_rgb or data.value_range == "auto":
        return None
    low, high = data.levels
    if not low <= value <= high:
        return Fill(value, needs_all_bands=False)
    return Fill(value, needs_all_bands=True) if len(set(data.read_bands)) > 1 else None
