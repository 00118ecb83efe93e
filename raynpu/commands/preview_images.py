"""Previews segmentation data: each class's share of the pixels, and a sheet of a step's training samples."""

from pathlib import Path

from raynpu.errors import InputError
from raynpu.tasks.base import count_samples, overrides
from raynpu.tasks.batches import training_batches
from raynpu.tasks.segmentation import pictures
from raynpu.tasks.segmentation.task import SegmentationTask

_COLUMNS = 4
_MAX_SAMPLES = 64


def preview_images(task: SegmentationTask, step: int, count: int, sheet: Path) -> dict[str, object]:
    if count > _MAX_SAMPLES:
        raise InputError(f"A sheet holds at most {_MAX_SAMPLES} samples.")
    if not pictures.may_replace(sheet):
        raise InputError(f"{sheet} exists, and is no earlier preview. Choose another --output.")
    task.data_spec.check(["train", "val"])
    counted = [] if overrides(task, "dataset") else [split for split in ("train", "val") if task.layout.pairs(split)]
    splits = {split: _class_shares(task, split) for split in counted}
    batches, index = training_batches(task, 1, 0).locate(step)
    batch = batches.opening(index, count)
    panels = []
    colors = task.layout.colors
    for number, (pixels, labels) in enumerate(zip(batch["images"], batch["labels"], strict=True), 1):
        image = pictures.to_rgb_image(pixels.numpy(), task.config.data)
        panels += [
            (f"step {step}, sample {number}", image),
            ("labels", pictures.overlay(image, labels.numpy(), colors)),
        ]
    sheet.parent.mkdir(parents=True, exist_ok=True)
    pictures.save_sheet(sheet, panels, _COLUMNS, zip(task.classes, colors, strict=False))
    data = task.config.plain()["data"]
    return {
        "step": step,
        "sheet": str(sheet),
        "bands": data["bands"],
        "value_range": data["value_range"],
        "splits": splits,
    }


def _class_shares(task: SegmentationTask, split: str) -> dict[str, object]:
    found = task.data_spec.survey(split)
    left_out = task.data_spec.left_out([split])
    ignored, *shares = (found.pixels / found.pixels.sum()).tolist()
    classes = zip(task.classes, shares, found.holders, strict=True)
    return {
        "images": count_samples(task, split),
        "classes": {name: {"share": share, "images": len(holders)} for name, share, holders in classes},
        "ignored_share": ignored,
        "left_out": {name.partition("/")[2]: count for name, count in left_out.items() if name.startswith(f"{split}/")},
    }
