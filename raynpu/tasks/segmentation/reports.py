"""Computes segmentation metrics from a confusion matrix, and writes the matrix as tables and as a picture.

torchmetrics is not used. Its metrics keep their own state and gather it across ranks, whereas a task returns plain
sums: the evaluation loop adds those on the host, leaves out filler batches, and counts once the ranks that share a
sample. Every metric is then a few lines on one exact int64 matrix, whose rows are the truth.
"""

import csv
from pathlib import Path

import numpy as np

from raynpu.tasks.base import UNSEEN

_MAX_CLASSES_TO_NAME = 40


def class_ious(confusion: np.ndarray) -> np.ndarray:
    """Returns each class's IoU, or NaN for a class that is absent from both truth and prediction."""
    union = confusion.sum(0) + confusion.sum(1) - confusion.diagonal()
    return np.divide(confusion.diagonal(), union, out=np.full(len(union), np.nan), where=union > 0)


def mean_iou(confusion: np.ndarray) -> float:
    """Returns the mean IoU of the classes that are present, or 1 if no pixel counts."""
    return float(np.nanmean(class_ious(confusion))) if confusion.any() else 1.0


def metrics(confusion: np.ndarray, classes: list[str]) -> dict[str, float]:
    """Returns the mIoU, the pixel accuracy, and each present class's IoU and share of the predicted pixels."""
    scored = {name: float(iou) for name, iou in zip(classes, class_ious(confusion), strict=True) if not np.isnan(iou)}
    shares = dict(zip(classes, (confusion.sum(0) / max(int(confusion.sum()), 1)).tolist(), strict=True))
    return {
        "miou": sum(scored.values()) / max(len(scored), 1),
        "pixel_accuracy": int(confusion.trace()) / max(int(confusion.sum()), 1),
        **{f"iou/{name}": iou for name, iou in scored.items()},
        **{f"predicted/{name}": shares[name] for name in scored},
    }


def unseen(confusion: np.ndarray, classes: list[str], trained: list[int]) -> dict[str, float]:
    """Counts and names the trained classes that no scored pixel has, and that a model can so miss at no cost."""
    names = [classes[label] for label in trained if not confusion[label].any()]
    return {UNSEEN: len(names), **{f"unseen/{name}": 1 for name in names}} if names else {}


def write_tables(confusion: np.ndarray, classes: list[str], folder: Path) -> None:
    classes = list(map(_escape_formula, classes))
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


def _escape_formula(name: str) -> str:
    """Prefixes an apostrophe to a name that a spreadsheet would take for a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def draw_confusion(confusion: np.ndarray, classes: list[str], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 6), layout="constrained")
    axes = figure.subplots()
    shown = axes.imshow(confusion / confusion.sum(1, keepdims=True).clip(min=1), cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted", ylabel="true")
    if len(classes) <= _MAX_CLASSES_TO_NAME:
        axes.set_xticks(range(len(classes)), classes, rotation=90, parse_math=False)
        axes.set_yticks(range(len(classes)), classes, parse_math=False)
    figure.colorbar(shown, label="share of the true class's pixels")
    figure.savefig(path)
