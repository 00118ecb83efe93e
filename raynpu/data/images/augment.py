"""Augments an image and its labels into a training sample. The result is a function of the seed."""

import random

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter
from scipy import ndimage

from raynpu.data.images.datasets import Sample
from raynpu.data.images.files.readers import IGNORED, Pixels, size_of
from raynpu.data.images.schema import DataConfig

Box = tuple[float, float, float, float]


def augment(data: DataConfig, sample: Sample, seed: int, holding: tuple[int, int] | None = None) -> Sample:
    """Scales, crops, mirrors, jitters and pads a sample. `holding` is a (row, column) that the crop must show."""
    image, labels = sample
    options = data.augment
    rng = random.Random(seed)
    size = size_of(image)
    height, width = data.crop_shape
    scale = rng.uniform(*options.scale) * (options.base_size or min(size)) / min(size)
    scaled_height, scaled_width = (max(round(side * scale), 1) for side in data.resize or size)
    row, column = holding or (None, None)
    left, right, shown_width = _window(size[1], scaled_width, width, column, rng)
    top, bottom, shown_height = _window(size[0], scaled_height, height, row, rng)
    # Only the part that the crop shows is resized.
    image = _resized(image, (shown_width, shown_height), (left, top, right, bottom))
    rows = _nearest_indices(top, bottom, shown_height)
    columns = _nearest_indices(left, right, shown_width)
    labels = labels[rows[:, None], columns]
    if options.flip and rng.random() < 0.5:
        image = image[:, ::-1] if isinstance(image, np.ndarray) else image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        labels = labels[:, ::-1]
    image = _jitter_bands(image, data, rng) if isinstance(image, np.ndarray) else _jitter_rgb(image, data, rng)
    x = rng.randint(0, width - shown_width)
    y = rng.randint(0, height - shown_height)
    padded = np.full((height, width), IGNORED, np.int16)
    padded[y : y + shown_height, x : x + shown_width] = labels
    return _padded(image, data, x, y), padded


def _window(side: int, scaled: int, crop: int, holding: int | None, rng: random.Random) -> tuple[float, float, int]:
    """Picks the crop along one axis. Returns its start and end in the stored image, and its length once scaled."""
    shown = min(scaled, crop)
    if holding is None:
        start = rng.randint(0, scaled - shown)
    else:
        # Not at the very edge, where little of the object would show.
        place = int((holding + 0.5) * scaled / side) - rng.randint(shown // 8, shown - 1 - shown // 8)
        start = min(max(place, 0), scaled - shown)
    return start * side / scaled, min((start + shown) * side / scaled, side), shown


def _nearest_indices(start: float, stop: float, count: int) -> np.ndarray:
    """Returns the source pixels of a nearest-neighbour resize of `start:stop` to `count` pixels."""
    return (start + (np.arange(count) + 0.5) * (stop - start) / count).astype(np.intp)


def _resized(image: Pixels, size: tuple[int, int], box: Box) -> Pixels:
    if isinstance(image, Image.Image):
        return image.resize(size, Image.Resampling.BILINEAR, box)
    bands = np.atleast_3d(image).astype(np.float32, copy=False).transpose(2, 0, 1)
    return np.dstack([np.asarray(_resized(Image.fromarray(band), size, box)) for band in bands])


def _jitter_amounts(data: DataConfig) -> tuple[float, ...]:
    """Returns the jitter of brightness, contrast, saturation and hue."""
    amounts = data.augment.color_jitter
    return amounts if isinstance(amounts, tuple) else (amounts, amounts, amounts, 0.0)


def _jitter_rgb(image: Image.Image, data: DataConfig, rng: random.Random) -> Image.Image:
    *strengths, hue = _jitter_amounts(data)
    for change, amount in zip(
        (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color), strengths, strict=True
    ):
        if amount:
            image = change(image).enhance(rng.uniform(1 - amount, 1 + amount))
    if hue:
        shift = round(256 * rng.uniform(-hue, hue))
        table = [(value + shift) % 256 for value in range(256)] + [*range(256)] * 2
        image = image.convert("HSV").point(table).convert("RGB")
    if rng.random() < data.augment.blur:
        image = image.filter(ImageFilter.GaussianBlur(rng.random()))
    return image


def _jitter_bands(values: np.ndarray, data: DataConfig, rng: random.Random) -> np.ndarray:
    """Jitters and blurs an array. Bands differ in their units, so the jitter works on normalised values."""
    brightness, contrast, saturation, _ = _jitter_amounts(data)
    if brightness or contrast or saturation:
        low, high = data.levels
        mean = np.array(data.mean)
        std = np.array(data.std)
        normal = ((values - low) / (high - low) * rng.uniform(1 - brightness, 1 + brightness) - mean) / std
        for amount, axes in ((contrast, (0, 1)), (saturation, 2)):
            centre = np.nan_to_num(normal).mean(axes, keepdims=True)
            normal = centre + (normal - centre) * rng.uniform(1 - amount, 1 + amount)
        values = ((normal * std + mean) * (high - low) + low).astype(np.float32)
    if rng.random() < data.augment.blur:
        values = ndimage.gaussian_filter(values, rng.random(), axes=(0, 1))
    return values


def _padded(image: Pixels, data: DataConfig, x: int, y: int) -> Pixels:
    """Places the image at (x, y) in a full-sized crop, padded with values that normalise to 0."""
    height, width = data.crop_shape
    if isinstance(image, np.ndarray):
        values = np.full((height, width, image.shape[2]), np.nan, np.float32)
        values[y : y + image.shape[0], x : x + image.shape[1]] = image
        return values
    low, high = data.levels
    canvas = Image.new("RGB", (width, height), tuple(round(low + (high - low) * float(value)) for value in data.mean))
    canvas.paste(image, (x, y))
    return canvas
