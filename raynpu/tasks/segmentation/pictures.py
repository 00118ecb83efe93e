"""Images with their labels, for people to look at."""

import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from raynpu.data.images.files.readers import IGNORED, Pixels
from raynpu.data.images.schema import DataConfig

Colors = list[tuple[int, int, int]]
_SOFTWARE = "raynpu"
_WIDEST_PANEL = 640
_MOST_IN_A_LEGEND = 60


def visible(pixels: Pixels, data: DataConfig) -> Image.Image:
    """Other images than RGB show their first three bands, or their first, stretched around the training mean."""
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
    """The type's highest value stands for no data."""
    return labels.astype(np.uint8 if classes <= 255 or (classes == 256 and labels.min() >= 0) else np.uint16)


def palette_mask(labels: np.ndarray, colors: Colors) -> Image.Image:
    """Its values are the class indices. More classes than a palette holds give a 16-bit image."""
    mask = Image.fromarray(stored_labels(labels, len(colors)))
    if mask.mode == "L":
        filled = [*colors, *[(255, 255, 255)] * (256 - len(colors))] if labels.min() < 0 else colors
        mask.putpalette([channel for color in filled for channel in color])
    return mask


def may_replace(path: Path) -> bool:
    """Only an earlier sheet gives way to a new one."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get("Software") == _SOFTWARE
    except OSError:
        return not path.exists()


def save_sheet(
    path: Path, panels: list[tuple[str, Image.Image]], columns: int, legend: Iterable[tuple[str, tuple[int, int, int]]]
) -> None:
    """Titled pictures in rows, over a legend."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    entries = list(legend)[:_MOST_IN_A_LEGEND]
    rows = -(-len(panels) // columns)
    aspect = min(max((image.height / image.width for _, image in panels), default=1), 2)
    width = 12 if panels else 8
    per_row = 5 if panels else 3
    height = rows * (width / columns * aspect + 0.3) + 0.25 * -(-len(entries) // per_row) + 0.2
    figure = Figure(figsize=(width, height), layout="constrained")
    for number, (title, image) in enumerate(panels, 1):
        small = image.copy()
        axes = figure.add_subplot(rows, columns, number)
        small.thumbnail((_WIDEST_PANEL, _WIDEST_PANEL))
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
