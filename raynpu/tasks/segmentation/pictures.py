"""Draws images with their labels: masks, overlays and sheets of several pictures."""

import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from raynpu.data.images.files.readers import IGNORED, Pixels
from raynpu.data.images.schema import DataConfig

Colors = list[tuple[int, int, int]]
_SOFTWARE = "raynpu"
_MAX_PANEL_SIDE = 640
_MAX_LEGEND_ENTRIES = 60


def to_rgb_image(pixels: Pixels, data: DataConfig) -> Image.Image:
    """Converts stored pixels to an RGB image for display.

    An image that is not RGB shows its first three bands, or else its first band, stretched around the training mean.
    """
    if isinstance(pixels, Image.Image):
        return pixels
    if data.is_rgb:
        return Image.fromarray(pixels.astype(np.uint8))
    low, high = data.levels
    bands = [0, 1, 2] if data.band_count >= 3 else [0, 0, 0]
    normal = ((np.atleast_3d(pixels)[..., bands] - low) / (high - low) - np.take(data.mean, bands)) / np.take(
        data.std, bands
    )
    return Image.fromarray(np.nan_to_num(128 + 50 * normal).clip(0, 255).astype(np.uint8))


def overlay(image: Image.Image, labels: np.ndarray, colors: Colors) -> Image.Image:
    painted = np.where((labels == IGNORED)[..., None], np.asarray(image), np.array(colors, np.uint8)[labels])
    return Image.blend(image, Image.fromarray(painted), 0.55)


def stored_labels(labels: np.ndarray, classes: int) -> np.ndarray:
    """Casts labels to uint8 or uint16. IGNORED wraps to the type's highest value, which stands for no data."""
    return labels.astype(np.uint8 if classes <= 255 or (classes == 256 and labels.min() >= 0) else np.uint16)


def palette_mask(labels: np.ndarray, colors: Colors) -> Image.Image:
    """Returns a palette image whose values are the class indices, or a 16-bit image if there are too many classes."""
    mask = Image.fromarray(stored_labels(labels, len(colors)))
    if mask.mode == "L":
        filled = [*colors, *[(255, 255, 255)] * (256 - len(colors))] if labels.min() < 0 else colors
        mask.putpalette([channel for color in filled for channel in color])
    return mask


def may_replace(path: Path) -> bool:
    """Returns whether `path` is free or holds a sheet that raynpu wrote, and so may be overwritten."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get("Software") == _SOFTWARE
    except OSError:
        return not path.exists()


def save_sheet(
    path: Path, panels: list[tuple[str, Image.Image]], columns: int, legend: Iterable[tuple[str, tuple[int, int, int]]]
) -> None:
    """Writes a PNG with titled pictures in rows, above a legend."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    entries = list(legend)[:_MAX_LEGEND_ENTRIES]
    rows = -(-len(panels) // columns)
    aspect = min(max((image.height / image.width for _, image in panels), default=1), 2)
    width = 12 if panels else 8
    per_row = 5 if panels else 3
    height = rows * (width / columns * aspect + 0.3) + 0.25 * -(-len(entries) // per_row) + 0.2
    figure = Figure(figsize=(width, height), layout="constrained")
    for number, (title, image) in enumerate(panels, 1):
        small = image.copy()
        axes = figure.add_subplot(rows, columns, number)
        small.thumbnail((_MAX_PANEL_SIDE, _MAX_PANEL_SIDE))
        axes.imshow(np.asarray(small), interpolation="nearest")
        axes.set_title(title[-60:], fontsize=9, parse_math=False)
        axes.set_axis_off()
    patches = [Patch(facecolor=tuple(np.array(color) / 255), edgecolor="grey") for _, color in entries]
    # matplotlib leaves out a label that starts with an underscore.
    drawn = figure.legend(patches, [f" {name[:40]}" for name, _ in entries], loc="outside lower center", ncols=per_row)
    for text in drawn.get_texts():
        text.set_parse_math(False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(path, format="png", metadata={"Software": _SOFTWARE})
