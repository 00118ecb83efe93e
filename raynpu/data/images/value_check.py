"""Refuses an image whose values lie far from those that the model was trained on, as on another scale."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from raynpu.data.images.datasets import Pairs
from raynpu.data.images.files.readers import ImageReader, Pixels, tiles
from raynpu.data.images.schema import DataConfig
from raynpu.errors import InputError

_MOST_SAMPLED_PIXELS = 100_000
_SAMPLED_WINDOWS = 256
_WINDOW_SIDE = 128
# How far beyond the range, in its own widths, and what share of a band's values may lie there. Glints may.
_ALLOWED_BEYOND = ((1.0, 0.25), (3.0, 0.01))
# Four bits more or less are a factor of 16, and a tile in deep shadow may be a tenth as bright as the others.
_OTHER_SCALE = 12
_BEYOND_THE_DARKEST = 4
_FACTORS = {"integer": (4, 16, 64, 256), "float": (10, 16, 100, 255, 1000, 4095, 10000, 65535)}


def sample_of(pixels: Pixels, most: int = _MOST_SAMPLED_PIXELS) -> np.ndarray:
    """Returns about `most` evenly spread pixels of an image, or fewer, as [pixels, bands]."""
    values = np.asarray(pixels)
    step = math.ceil(math.sqrt(values.shape[0] * values.shape[1] / most))
    return values[::step, ::step].reshape(-1, values.shape[2]).astype(np.float64)


def brightness_of(sample: np.ndarray, levels: tuple[float, float]) -> tuple[float, float] | None:
    """Returns the 1st and 99th percentile of the pixels' mean magnitude, in widths of the value range.

    Black pixels are left out.
    """
    magnitudes = np.ma.masked_invalid(np.abs(sample)).mean(1).compressed() / (levels[1] - levels[0])
    if not magnitudes.any():
        return None
    dark, bright = np.percentile(magnitudes[magnitudes > 0], (1, 99))
    return float(f"{dark:.4g}"), float(f"{bright:.4g}")


def is_checked(data: DataConfig) -> bool:
    """Whether values are checked at all. 8-bit images are not, since they have only one scale."""
    return data.check_values and not data.is_rgb and data.pixel_type != "uint8"


def check_pairs(reader: ImageReader, pairs: Pairs) -> None:
    """Checks each image file of a split."""
    if not is_checked(reader.data):
        return
    paths = dict.fromkeys(place[0] for index in range(len(pairs)) if (place := pairs.image(index)))
    threads = ThreadPoolExecutor()
    try:
        list(threads.map(lambda path: check_file(reader, path), paths))
    finally:
        threads.shutdown(cancel_futures=True)


def check_file(reader: ImageReader, path: Path) -> None:
    """Checks the values of an image file. A scene is judged as a whole, from windows all over it."""
    if not is_checked(reader.data):
        return
    if size := reader.scene_size(path):
        windows = tiles(size, _WINDOW_SIDE)
        chosen = np.random.default_rng(0).permutation(len(windows))[:_SAMPLED_WINDOWS]
        most = _MOST_SAMPLED_PIXELS // len(chosen)
        sample = np.concatenate([sample_of(reader.read(path, windows[index]).pixels, most) for index in sorted(chosen)])
    else:
        sample = sample_of(reader.read(path).pixels)
    check_sample(reader.data, path, sample)


def check_sample(data: DataConfig, name: Path | str, sample: np.ndarray) -> None:
    """Raises InputError for values far from the training images'. `sample` is [pixels, bands], NaN for no data."""
    if not is_checked(data) or np.isnan(sample).all():
        return
    trained = _trained_brightness(data)
    found = brightness_of(sample, data.levels)
    outliers = _outliers(data, sample)
    if not outliers.size and not (trained and found and _is_on_another_scale(found, trained)):
        return
    low, high = data.levels
    values, counts = np.unique(outliers, return_counts=True)
    if outliers.size and counts.max() > 0.9 * outliers.size:
        value = f"{values[counts.argmax()]:.9g}"
        remedy = f"If {value} stands for no data, tag the image so, or for one without a tag set data.nodata={value}."
    else:
        factor = _likely_factor(data, found[1] / trained[1]) if found and trained else 1.0
        remedy = (
            f"If it is on another scale, give its values for {low:g} and {high:g}, as in "
            f"data.value_range=[{low * factor:.7g},{high * factor:.7g}]."
        )
    raise InputError(
        f"{name} holds values from {np.nanmin(sample):g} to {np.nanmax(sample):g}, far outside what the model was "
        f"trained on: {low:g} to {high:g}, with a mean of {_moments(data)[0].mean():.5g}. {remedy} "
        "To use its values as they are, set data.check_values=false."
    )


def _outliers(data: DataConfig, sample: np.ndarray) -> np.ndarray:
    """Returns the values far beyond the range, if some band has too many of them."""
    mean, std = _moments(data)
    # Nothing is clipped, so the training images may have exceeded a range that the user gave.
    low = min(data.levels[0], mean.min(), 0.0)
    high = max(data.levels[1], (mean + 3 * std).max(), 0.0)
    counts = np.maximum((~np.isnan(sample)).sum(0), 1)
    for widths, allowed in _ALLOWED_BEYOND:
        # Where nothing was negative, no ordinary image is much so.
        below = widths if low < 0 else 0.25
        is_beyond = (sample < low - below * (high - low)) | (sample > high + widths * (high - low))
        if (is_beyond.sum(0) / counts).max() > allowed:
            return np.asarray(sample[is_beyond])
    return np.empty(0)


def _is_on_another_scale(found: tuple[float, float], trained: tuple[float, float]) -> bool:
    """Whether both the dark and the bright percentile have moved. Water, shadow or snow move only one."""
    dark = found[0] / trained[0]
    bright = found[1] / trained[1]
    is_below = bright < 1 / _OTHER_SCALE and dark < 1 / _BEYOND_THE_DARKEST
    return is_below or (bright > _OTHER_SCALE and dark > _BEYOND_THE_DARKEST)


def _trained_brightness(data: DataConfig) -> tuple[float, float] | None:
    """Returns `data.brightness`, or else an estimate from the training files' mean and deviation."""
    if data.brightness or not (data.train or data.root):
        return data.brightness
    mean, std = _moments(data)
    width = data.levels[1] - data.levels[0]
    level = float(np.abs(mean).mean()) / width
    # An estimate should rather let an image pass, so this is less than the percentiles of most data.
    spread = 1.5 * float(std.mean()) / width
    return (max(level - spread, level / 8), level + spread) if level else None


def _moments(data: DataConfig) -> tuple[np.ndarray, np.ndarray]:
    """Returns each band's mean and deviation in stored units. A `std` of 1 marks a constant band, and becomes 0."""
    low, high = data.levels
    std = np.array(data.std)
    return low + (high - low) * np.array(data.mean), (high - low) * np.where(std == 1, 0, std)


def _likely_factor(data: DataConfig, ratio: float) -> float:
    """Returns the common change of scale, such as 16 or 255, that is nearest to a ratio of brightness."""
    usual = _FACTORS["integer" if data.pixel_type == "integer" else "float"]
    factors = [*usual, *(1 / factor for factor in usual)]
    return min(factors, key=lambda factor: abs(math.log(factor / ratio)))
