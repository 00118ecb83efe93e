"""Finds where an image has no data, from the image's own marks and from the config."""

from dataclasses import dataclass

import numpy as np

from raynpu.data.images.schema import DataConfig

# No measurement is this large, and tools write float32's limit for no data without always saying so.
LARGEST_VALUE = 1e30


@dataclass(frozen=True)
class Marks:
    """The ways in which an image itself marks where it has no data."""

    # The no-data value of each band, or one for all.
    tags: tuple[float | None, ...] = (None,)
    # What a mask band or a transparent colour hides, [height, width, bands or 1].
    hidden: np.ndarray | None = None
    # Whether the last band is transparency.
    has_alpha: bool = False


def comparable_tag(tag: float | None) -> float | None:
    """Returns a no-data tag in a form that a config can store.

    NaN and the limits of floats all become LARGEST_VALUE, since each always means no data.
    """
    return tag if tag is None or abs(tag) < LARGEST_VALUE else LARGEST_VALUE


def find_hidden(stored: np.ndarray, bands: list[int], marks: Marks) -> np.ndarray | None:
    """Returns where a mask band or transparency hides the given bands, which are counted from 0."""
    shape = (*stored.shape[:2], len(bands))
    hidden = None if marks.hidden is None else np.broadcast_to(marks.hidden, stored.shape)[..., bands]
    # An alpha band that the model reads holds data.
    if marks.has_alpha and stored.shape[2] - 1 not in bands:
        transparent = np.broadcast_to(stored[..., -1:] == 0, shape)
        return transparent if hidden is None else hidden | transparent
    return hidden


def find_absent(values: np.ndarray, bands: list[int], marks: Marks, data: DataConfig) -> np.ndarray:
    """Returns where `values`, which holds only the given bands, is NaN or has a no-data value."""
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
    """A value that means no data, in any one band or only where all bands have it."""

    value: float
    needs_all_bands: bool


def unmarked_fill(data: DataConfig) -> Fill | None:
    """Returns the no-data value for an input that has no marks, such as an array.

    It is the training images' tag, and applies only where that cannot be a measurement.
    """
    value = data.training_nodata
    if not isinstance(value, float) or value == LARGEST_VALUE or data.is_rgb or data.value_range == "auto":
        return None
    low, high = data.levels
    if not low <= value <= high:
        return Fill(value, needs_all_bands=False)
    return Fill(value, needs_all_bands=True) if len(set(data.read_bands)) > 1 else None
