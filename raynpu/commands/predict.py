"""Runs a segmentation model over image files."""

import glob
import importlib.util
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from raynpu.commands.predict_scene import mask_on_map, windows, write_scene
from raynpu.commands.predictor import Predictor
from raynpu.config.layers import Layer, is_override
from raynpu.data.images.folders import IMAGE_SUFFIXES, find_files
from raynpu.data.images.headers import read_header
from raynpu.errors import InputError
from raynpu.tasks.segmentation import pictures


def predict_images(name: str, images: str, output: str, layers: list[Layer]) -> int:
    # A shell has expanded a glob into several arguments.
    is_image = [not is_override(layer) and Path(str(layer)).suffix.lower() in IMAGE_SUFFIXES for layer in layers]
    named = [images, *(layer for layer, image in zip(layers, is_image, strict=True) if image)]
    settings = [layer for layer, image in zip(layers, is_image, strict=True) if not image]
    return len(write_predictions(name, named, output, settings))


def predict_arrays(name: str, images: Any, layers: list[Layer]) -> Any:
    def of(given: Any) -> Any:
        if isinstance(given, list | tuple) and any(isinstance(each, str | os.PathLike) for each in given):
            return [of(each) for each in given]
        if not isinstance(given, str | os.PathLike):
            return predictor.of_values(given)
        labels = [_labels_of(predictor, path) for path in _files(os.fspath(given))]
        return labels[0] if os.path.isfile(given) else labels

    with Predictor(name, layers) as predictor:
        return of(images)


def _labels_of(predictor: Predictor, path: Path) -> np.ndarray:
    if (size := predictor.reader.scene_size(path)) is None:
        return predictor.labels(predictor.reader.read(path))
    whole = np.empty(size, np.int16)
    for window, labels, _ in windows(predictor, path):
        whole[window] = labels
    return whole


def write_predictions(name: str, images: list[Any], output: str, layers: list[Layer]) -> list[Path]:
    """Returns each image's mask."""
    if not all(isinstance(each, str | os.PathLike) for each in images):
        raise InputError("`output` is for files, whose names the masks get. Without it the labels are returned.")
    targets = _targets([os.fspath(each) for each in images], Path(output))
    with Predictor(name, layers) as predictor:
        task = predictor.task
        if not task.config.data.legacy_reading:
            for path in targets.values():
                predictor.reader.check(path, read_header(path))
        masks = [_write(predictor, path, Path(output), relative) for relative, path in targets.items()]
        legend = Path(output, "legend.png")
        if pictures.may_replace(legend):
            entries = [(f"{label}: {name}", task.layout.colors[label]) for label, name in enumerate(task.classes)]
            pictures.save_sheet(legend, [], 1, entries)
    return masks


def _write(predictor: Predictor, path: Path, output: Path, relative: Path) -> Path:
    mask, overlay, colors = output / "masks" / relative, output / "overlays" / relative, predictor.task.layout.colors
    on_map = mask.with_suffix(".tif")
    for file in (mask, overlay):
        file.parent.mkdir(parents=True, exist_ok=True)
    if size := predictor.reader.scene_size(path):
        write_scene(predictor, path, size, on_map, overlay)
        return on_map
    picture = predictor.reader.read(path)
    labels = predictor.labels(picture)
    pictures.palette_mask(labels, colors).save(mask)
    pictures.overlay(pictures.visible(picture.pixels, predictor.task.config.data), labels, colors).save(overlay)
    if not read_header(path).is_on_a_map:
        return mask
    if importlib.util.find_spec("rasterio") is None:
        logging.getLogger("raynpu").warning("The mask of %s has no place on the map: install 'raynpu[geo]'.", path)
        return mask
    with mask_on_map(path, on_map, colors) as write:
        write(labels)
    return on_map


def _files(name: str) -> list[Path]:
    matches = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
    files = [file for match in map(Path, matches) for file in (find_files(match) if match.is_dir() else [match])]
    if not files:
        raise InputError(f"{name} names no image.")
    return files


def _targets(named: list[str], output: Path) -> dict[Path, Path]:
    """Each input by the relative name of its outputs."""
    found = [file.absolute() for name in named for file in _files(name)]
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
        mask = output / "masks" / relative
        # The likeliest file to be there is a true mask, which could not be made again.
        if taken := next(filter(Path.exists, (mask, mask.with_suffix(".tif"), output / "overlays" / relative)), None):
            raise InputError(f"{taken} exists. Choose another --output; nothing was written.")
    return targets
