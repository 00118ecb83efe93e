"""Metrics from a confusion matrix, and files that show an evaluation or a prediction."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

from raynpu.data.images.readers import IGNORED

Colors = list[tuple[int, int, int]]
_WIDEST_PANEL, _MOST_CLASSES_TO_NAME = 640, 40


def class_ious(confusion: np.ndarray) -> np.ndarray:
    """Rows are the truth. NaN for a class that is absent from both truth and prediction."""
    union = confusion.sum(0) + confusion.sum(1) - confusion.diagonal()
    return np.divide(confusion.diagonal(), union, out=np.full(len(union), np.nan), where=union > 0)


def metrics(confusion: np.ndarray, classes: list[str]) -> dict[str, float]:
    scored = {name: float(iou) for name, iou in zip(classes, class_ious(confusion), strict=True) if not np.isnan(iou)}
    return {
        "miou": sum(scored.values()) / max(len(scored), 1),
        "pixel_accuracy": int(confusion.trace()) / max(int(confusion.sum()), 1),
        **{f"iou/{name}": iou for name, iou in scored.items()},
    }


def write_tables(confusion: np.ndarray, classes: list[str], folder: Path) -> None:
    classes = list(map(_as_text, classes))
    per_class = zip(classes, class_ious(confusion), confusion.sum(1), confusion.sum(0), strict=True)
    tables = {
        "classes.csv": [("class", "iou", "true_pixels", "predicted_pixels"), *per_class],
        "confusion.csv": [
            ("true \\ predicted", *classes),
            *((name, *row) for name, row in zip(classes, confusion, strict=True)),
        ],
    }
    for name, rows in tables.items():
        with open(folder / name, "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)


def _as_text(name: str) -> str:
    """A spreadsheet takes a cell that starts so for a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def draw_confusion(confusion: np.ndarray, classes: list[str], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 6), layout="constrained")
    axes = figure.subplots()
    shown = axes.imshow(confusion / confusion.sum(1, keepdims=True).clip(min=1), cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted", ylabel="true")
    if len(classes) <= _MOST_CLASSES_TO_NAME:
        axes.set_xticks(range(len(classes)), classes, rotation=90, parse_math=False)
        axes.set_yticks(range(len(classes)), classes, parse_math=False)
    figure.colorbar(shown, label="share of the true class's pixels")
    figure.savefig(path)


def overlay(image: Image.Image, labels: np.ndarray, colors: Colors) -> Image.Image:
    painted = np.where((labels == IGNORED)[..., None], np.asarray(image), np.array(colors, np.uint8)[labels])
    return Image.blend(image, Image.fromarray(painted), 0.55)


def comparison(image: Image.Image, truth: np.ndarray, predicted: np.ndarray, colors: Colors) -> Image.Image:
    """The image, the truth and the prediction, side by side."""
    panels = [image.copy(), overlay(image, truth, colors), overlay(image, predicted, colors)]
    for panel in panels:
        panel.thumbnail((_WIDEST_PANEL, _WIDEST_PANEL))
    return Image.fromarray(np.hstack([np.asarray(panel) for panel in panels]))


def palette_mask(labels: np.ndarray, colors: Colors) -> Image.Image:
    """Its values are the class indices. More classes than a palette holds give a 16-bit image."""
    if labels.max() > 255 or len(colors) > 256:
        return Image.fromarray(labels.astype(np.uint16))
    mask = Image.fromarray(labels.astype(np.uint8))
    mask.putpalette([channel for color in colors for channel in color])
    return mask
