"""Runs a segmentation model on this machine's first device."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from PIL import Image

from raynpu.config.layers import Layer
from raynpu.data.images.files.headers import Header
from raynpu.data.images.files.nodata import LARGEST_VALUE, Marks
from raynpu.data.images.files.readers import IGNORED, ImageReader, Picture
from raynpu.data.images.value_check import check_sample, is_checked, sample_of
from raynpu.errors import InputError
from raynpu.launch.local import local_accelerator
from raynpu.parallel.apply import apply_kernels
from raynpu.sources.source import open_task
from raynpu.tasks.segmentation.task import SegmentationTask

# The class indices of one image or a batch, or a list of such results.
Labels = np.ndarray | list["Labels"]


class Predictor(ExitStack):
    """A loaded segmentation model with its image reader. Closing it undoes what `apply_kernels` set up."""

    def __init__(self, name: str, layers: list[Layer]) -> None:
        super().__init__()
        source, task = open_task(name, layers)
        if not isinstance(task, SegmentationTask):
            raise InputError(f"{source} is not a segmentation model. Try `raynpu generate`.")
        self.task = task
        self.reader = ImageReader(task.config.data)
        self._accelerator = local_accelerator(task.config)
        self.model = task.model_spec.restore(source.weights(task)).to(self._accelerator.device)
        # Use the same kernels as an evaluation does, so that near ties resolve the same way.
        apply_kernels(self.model, task.model_spec, self._accelerator, "fp32", logging.getLogger("raynpu").warning, self)

    def labels(self, picture: Picture) -> np.ndarray:
        """Returns the class of each pixel, or IGNORED where there is no data."""
        with torch.no_grad():
            pixels = self._accelerator.to_device(torch.from_numpy(np.array(picture.pixels)))
            labels = self.task.predict(self.model, pixels)
        return labels if picture.missing is None else np.where(picture.missing, IGNORED, labels)

    def predict_values(self, images: Any) -> Labels:
        """Returns the labels of a Pillow image or an array, of a batch, or of a list.

        The bands may come last, or before the height as in the ONNX graph.
        """
        if isinstance(images, list | tuple) and all(isinstance(each, np.ndarray | Image.Image) for each in images):
            return [self.predict_values(image) for image in images]
        if isinstance(images, Image.Image):
            return self._checked_labels("The image", self.reader.from_image(images))
        values = images if np.ma.isMaskedArray(images) else np.asarray(images)
        if values.dtype.kind not in "uif" or values.ndim not in (2, 3, 4) or not values.size:
            raise InputError(
                "An image is a Pillow image or an array of numbers, [height, width, bands]; this is "
                f"{type(images).__name__}, of shape {list(values.shape)}."
            )
        if values.ndim == 4:
            return np.stack([self.predict_values(image) for image in values])
        return self._checked_labels("The array", self._picture(values[..., None] if values.ndim == 2 else values))

    def _checked_labels(self, name: str, picture: Picture) -> np.ndarray:
        if is_checked(data := self.task.config.data):
            check_sample(data, name, sample_of(picture.pixels))
        return self.labels(picture)

    def _picture(self, values: np.ndarray) -> Picture:
        """Converts an array to a `Picture` as if it had been read from a file, and checks that it suits the model."""
        data = self.task.config.data
        counts = (1, 3, 4) if data.is_rgb else (data.band_count,)
        if values.shape[2] not in counts and (values.shape[0] in counts or values.shape[0] < values.shape[2]):
            values = values.transpose(1, 2, 0)
        # A masked array from rasterio carries its file's no-data mask. uint8 cannot hold NaN, so NaN joins the mask.
        hidden = np.ma.getmaskarray(values) if np.ma.isMaskedArray(values) else None
        values = np.ma.filled(values, 0)
        if data.pixel_type == "uint8" and (is_nan := np.isnan(values)).any():
            hidden = is_nan if hidden is None else hidden | is_nan
            values = np.where(is_nan, 0, values)
        # JSON and tensors lose the type that the values were stored in.
        is_whole = values.dtype.kind != "f" or bool((np.nan_to_num(values) % 1 == 0).all())
        if data.pixel_type == "uint8" and is_whole and values.min() >= 0 and values.max() <= 255:
            values = values.astype(np.uint8)
        is_bytes = values.dtype == np.uint8
        is_float = not is_whole or (values.dtype.kind == "f" and data.pixel_type == "float")
        pixel_type = "uint8" if is_bytes else "float" if is_float else "integer"
        height, width, bands = values.shape
        has_alpha = data.is_rgb and bands == 4
        self.reader.check("The array", Header(height, width, bands, pixel_type, is_bytes and bands in (1, 3, 4)))
        if hidden is None:
            return self.reader.from_stored(values, Marks(has_alpha=has_alpha))
        return self.reader.from_stored(values, Marks((LARGEST_VALUE,), hidden, has_alpha))
