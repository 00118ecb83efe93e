"""Runs a segmentation model over image files."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from raynpu.commands.predict_files import find_images, output_names
from raynpu.commands.predict_scene import geotiff_mask_writer, predict_windows, write_scene
from raynpu.commands.predictor import Labels, Predictor
from raynpu.config.layers import Layer, is_override
from raynpu.data.images.files.headers import read_header
from raynpu.data.images.files.rasters import gdal
from raynpu.data.images.value_check import check_file
from raynpu.errors import InputError
from raynpu.tasks.segmentation import pictures


def predict_images(name: str, images: str, output: str, layers: list[Layer]) -> int:
    """Writes the predictions of `raynpu predict`, and returns the number of images."""
    # A shell may have expanded a glob into several arguments, which then arrive among the layers.
    is_image = [_is_image_argument(layer) for layer in layers]
    named = [images, *(layer for layer, image in zip(layers, is_image, strict=True) if image)]
    settings = [layer for layer, image in zip(layers, is_image, strict=True) if not image]
    return len(write_predictions(name, named, output, settings))


def _is_image_argument(layer: Layer) -> bool:
    if not isinstance(layer, str | os.PathLike) or is_override(layer):
        return False
    return Path(layer).suffix.lower() not in (".yaml", ".yml", ".json") and not os.fspath(layer).startswith("/dev/")


def predict_arrays(name: str, images: object, layers: list[Layer]) -> Labels:
    """Returns the labels of files, folders, globs, Pillow images or arrays, as `raynpu.predict` does."""

    def predict(given: object) -> Labels:
        if isinstance(given, list | tuple) and any(isinstance(each, str | os.PathLike) for each in given):
            return [predict(each) for each in given]
        if not isinstance(given, str | os.PathLike):
            return predictor.predict_values(given)
        paths = find_images([os.fspath(given)])
        _check_images(predictor, paths)
        labels: list[Labels] = [_predict_file(predictor, path) for path in paths]
        return labels[0] if os.path.isfile(given) else labels

    with Predictor(name, layers) as predictor:
        return predict(images)


def _check_images(predictor: Predictor, paths: list[Path]) -> None:
    """Refuses an image that the model does not take, before any is predicted."""
    if predictor.task.config.data.to_rgb:
        return
    for path in paths:
        predictor.reader.check(path, read_header(path))
        check_file(predictor.reader, path)


def _predict_file(predictor: Predictor, path: Path) -> np.ndarray:
    if (size := predictor.reader.scene_size(path)) is None:
        return predictor.labels(predictor.reader.read(path))
    whole = np.empty(size, np.int16)
    for window, labels, _ in predict_windows(predictor, path):
        whole[window] = labels
    return whole


def write_predictions(name: str, images: list[Any], output: str, layers: list[Layer]) -> list[Path]:
    """Writes a mask and an overlay for each image, and one legend. Returns the masks' paths."""
    if not all(isinstance(each, str | os.PathLike) for each in images):
        raise InputError("`output` is for files, whose names the masks get. Without it the labels are returned.")
    targets = output_names([os.fspath(each) for each in images], Path(output))
    with Predictor(name, layers) as predictor:
        task = predictor.task
        _check_images(predictor, list(targets.values()))
        if georeferenced := next((path for path in targets.values() if read_header(path).is_georeferenced), None):
            # Only rasterio can georeference a mask, so check that it is installed before anything is written.
            with gdal(georeferenced):
                pass
        masks = [_write_prediction(predictor, path, Path(output), relative) for relative, path in targets.items()]
        legend = Path(output, "legend.png")
        if pictures.may_replace(legend):
            entries = [(f"{label}: {name}", task.layout.colors[label]) for label, name in enumerate(task.classes)]
            pictures.save_sheet(legend, [], 1, entries)
    return masks


def _write_prediction(predictor: Predictor, path: Path, output: Path, relative: Path) -> Path:
    """Writes one image's mask and overlay. Returns the mask's path, which is the GeoTIFF's if there is one."""
    mask = output / "masks" / relative
    overlay = output / "overlays" / relative
    colors = predictor.task.layout.colors
    geotiff = mask.with_suffix(".tif")
    for file in (mask, overlay):
        file.parent.mkdir(parents=True, exist_ok=True)
    if size := predictor.reader.scene_size(path):
        write_scene(predictor, path, size, geotiff, overlay)
        return geotiff
    picture = predictor.reader.read(path)
    labels = predictor.labels(picture)
    pictures.palette_mask(labels, colors).save(mask)
    pictures.overlay(pictures.to_rgb_image(picture.pixels, predictor.task.config.data), labels, colors).save(overlay)
    if not read_header(path).is_georeferenced:
        return mask
    with geotiff_mask_writer(path, geotiff, colors) as write:
        write(labels)
    return geotiff
