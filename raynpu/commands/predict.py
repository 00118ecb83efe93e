"""Runs a segmentation model over image files."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from raynpu.commands.predict_files import find_images, output_names
from raynpu.commands.predict_scene import mask_on_map, windows, write_scene
from raynpu.commands.predictor import Predictor
from raynpu.config.layers import Layer, is_override
from raynpu.data.images.files.headers import read_header
from raynpu.data.images.files.rasters import gdal
from raynpu.data.images.value_check import check_file
from raynpu.errors import InputError
from raynpu.tasks.segmentation import pictures


def predict_images(name: str, images: str, output: str, layers: list[Layer]) -> int:
    # A shell has expanded a glob into several arguments.
    is_image = [_is_no_setting(layer) for layer in layers]
    named = [images, *(layer for layer, image in zip(layers, is_image, strict=True) if image)]
    settings = [layer for layer, image in zip(layers, is_image, strict=True) if not image]
    return len(write_predictions(name, named, output, settings))


def _is_no_setting(layer: Layer) -> bool:
    if not isinstance(layer, str | os.PathLike) or is_override(layer):
        return False
    return Path(layer).suffix.lower() not in (".yaml", ".yml", ".json") and not os.fspath(layer).startswith("/dev/")


def predict_arrays(name: str, images: Any, layers: list[Layer]) -> Any:
    def of(given: Any) -> Any:
        if isinstance(given, list | tuple) and any(isinstance(each, str | os.PathLike) for each in given):
            return [of(each) for each in given]
        if not isinstance(given, str | os.PathLike):
            return predictor.of_values(given)
        paths = find_images([os.fspath(given)])
        _check(predictor, paths)
        labels = [_labels_of(predictor, path) for path in paths]
        return labels[0] if os.path.isfile(given) else labels

    with Predictor(name, layers) as predictor:
        return of(images)


def _check(predictor: Predictor, paths: list[Path]) -> None:
    """Refuses an image that the model does not take, before any is predicted."""
    if predictor.task.config.data.to_rgb:
        return
    for path in paths:
        predictor.reader.check(path, read_header(path))
        check_file(predictor.reader, path)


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
    targets = output_names([os.fspath(each) for each in images], Path(output))
    with Predictor(name, layers) as predictor:
        task = predictor.task
        _check(predictor, list(targets.values()))
        if on_a_map := next((path for path in targets.values() if read_header(path).is_on_a_map), None):
            # Only rasterio can give a mask its place, so it must be there before anything is written.
            with gdal(on_a_map):
                pass
        masks = [_write(predictor, path, Path(output), relative) for relative, path in targets.items()]
        legend = Path(output, "legend.png")
        if pictures.may_replace(legend):
            entries = [(f"{label}: {name}", task.layout.colors[label]) for label, name in enumerate(task.classes)]
            pictures.save_sheet(legend, [], 1, entries)
    return masks


def _write(predictor: Predictor, path: Path, output: Path, relative: Path) -> Path:
    mask = output / "masks" / relative
    overlay = output / "overlays" / relative
    colors = predictor.task.layout.colors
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
    with mask_on_map(path, on_map, colors) as write:
        write(labels)
    return on_map
