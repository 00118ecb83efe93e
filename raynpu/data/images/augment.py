"""A training sample from an image and its labels. The seed decides everything."""

import random

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from raynpu.data.images.datasets import Sample
from raynpu.data.images.readers import IGNORED
from raynpu.data.images.schema import DataConfig, as_pair


def augment(data: DataConfig, sample: Sample, seed: int) -> Sample:
    image, labels = sample
    options, rng = data.augment, random.Random(seed)
    height, width = as_pair(data.crop_size)
    scale = rng.uniform(*options.scale) * (options.base_size or min(image.size)) / min(image.size)
    left, right, shown_width = _window(image.width, scale, width, rng)
    top, bottom, shown_height = _window(image.height, scale, height, rng)
    # Only the part that the crop shows is resized.
    image = image.resize((shown_width, shown_height), Image.Resampling.BILINEAR, (left, top, right, bottom))
    rows = _nearest_indices(top, bottom, shown_height)
    columns = _nearest_indices(left, right, shown_width)
    labels = labels[rows[:, None], columns]
    if options.flip and rng.random() < 0.5:
        image, labels = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), labels[:, ::-1]
    image = _jitter(image, options.color_jitter, rng)
    if rng.random() < options.blur:
        image = image.filter(ImageFilter.GaussianBlur(rng.random()))
    x, y = rng.randint(0, width - shown_width), rng.randint(0, height - shown_height)
    canvas = Image.new("RGB", (width, height), tuple(round(255 * value) for value in data.mean))
    canvas.paste(image, (x, y))
    padded = np.full((height, width), IGNORED, np.int16)
    padded[y : y + shown_height, x : x + shown_width] = labels
    return canvas, padded


def _window(side: int, scale: float, crop: int, rng: random.Random) -> tuple[float, float, int]:
    """Where the crop lies along one side of the stored image, and how many of its pixels that fills."""
    scaled = max(round(side * scale), 1)
    shown = min(scaled, crop)
    start = rng.randint(0, scaled - shown)
    return start * side / scaled, min((start + shown) * side / scaled, side), shown


def _nearest_indices(start: float, stop: float, count: int) -> np.ndarray:
    """The source pixels of a nearest-neighbour resize of `start:stop` to `count` pixels."""
    return (start + (np.arange(count) + 0.5) * (stop - start) / count).astype(np.intp)


def _jitter(image: Image.Image, amounts: float | tuple[float, ...], rng: random.Random) -> Image.Image:
    *strengths, hue = amounts if isinstance(amounts, tuple) else (amounts, amounts, amounts, 0.0)
    for change, amount in zip(
        (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color), strengths, strict=True
    ):
        if amount:
            image = change(image).enhance(rng.uniform(1 - amount, 1 + amount))
    if hue:
        shift = round(256 * rng.uniform(-hue, hue))
        table = [(value + shift) % 256 for value in range(256)] + [*range(256)] * 2
        image = image.convert("HSV").point(table).convert("RGB")
    return image
