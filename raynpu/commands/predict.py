"""Runs a segmentation model over image files."""

import glob
import logging
import os
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from raynpu.cluster.local import local_accelerator
from raynpu.config.layers import Layer, is_override
from raynpu.data.images.readers import IMAGE_SUFFIXES, image_files, read_image
from raynpu.driver.source import open_task
from raynpu.errors import InputError
from raynpu.parallel.apply import apply_kernels
from raynpu.tasks.segmentation import reports
from raynpu.tasks.segmentation.task import SegmentationTask


def predict_images(name: str, images: str, output: str, layers: list[Layer]) -> int:
    # A shell has expanded a glob into several arguments.
    is_image = [not is_override(layer) and Path(str(layer)).suffix.lower() in IMAGE_SUFFIXES for layer in layers]
    named = [images, *(str(layer) for layer, image in zip(layers, is_image, strict=True) if image)]
    targets = _targets(named, Path(output))
    source, task = open_task(name, [layer for layer, image in zip(layers, is_image, strict=True) if not image])
    if not isinstance(task, SegmentationTask):
        raise InputError(f"{source} is not a segmentation model. Try `raynpu generate`.")
    accelerator = local_accelerator(task.config)
    model = task.model_spec.restore(source.weights(task)).to(accelerator.device)
    # As in an evaluation, so that near ties fall the same way.
    with ExitStack() as undo:
        apply_kernels(model, task.model_spec, accelerator, "fp32", logging.getLogger("raynpu").warning, undo)
        for relative, path in targets.items():
            image, _ = read_image(path)
            with torch.no_grad():
                labels = task.predict(model, accelerator.to_device(torch.from_numpy(np.array(image))))
            colors = task.layout.colors
            for kind, picture in (
                ("masks", reports.palette_mask(labels, colors)),
                ("overlays", reports.overlay(image, labels, colors)),
            ):
                (file := Path(output, kind, relative)).parent.mkdir(parents=True, exist_ok=True)
                picture.save(file)
    return len(targets)


def _targets(named: list[str], output: Path) -> dict[Path, Path]:
    """Each input by the relative name of its outputs."""
    found: list[Path] = []
    for name in named:
        matches = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
        files = [file for match in map(Path, matches) for file in (image_files(match) if match.is_dir() else [match])]
        if not files:
            raise InputError(f"{name} names no image.")
        found += [file.absolute() for file in files]
    base = (
        Path(named[0]).absolute()
        if os.path.isdir(named[0]) and len(named) == 1
        else Path(os.path.commonpath([f.parent for f in found]))
    )
    targets: dict[Path, Path] = {}
    for file in found:
        relative = file.relative_to(base).with_suffix(".png")
        if (other := targets.setdefault(relative, file)) != file:
            raise InputError(f"{other} and {file} would get the same mask file.")
        # The likeliest file to be there is a true mask, which could not be made again.
        if taken := next((path for kind in ("masks", "overlays") if (path := output / kind / relative).exists()), None):
            raise InputError(f"{taken} exists. Choose another --output; nothing was written.")
    return targets
