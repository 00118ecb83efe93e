"""The data spec of images with masks."""

import logging
import os
from functools import partial
from typing import Any

import numpy as np
import xxhash

from raynpu.config.schema import Config
from raynpu.data.images.augment import augment
from raynpu.data.images.layouts import DatasetLayout
from raynpu.data.images.pixel_counts import count_pixels
from raynpu.data.spec import DataSpec
from raynpu.errors import InputError


class ImageSpec(DataSpec):
    def __init__(self, config: Config[Any, Any], layout: DatasetLayout, has_own_dataset: bool) -> None:
        """A task with its own `dataset` need not name any files in the config."""
        self._config, self._layout, self._has_own_dataset = config, layout, has_own_dataset
        self.augment = partial(augment, config.data)

    def pixel_counts(self, split: str) -> np.ndarray:
        """The ignored pixels, followed by each class's."""
        pairs = self._layout.pairs(split)
        if pairs is None:
            raise InputError(f"model.loss.class_weights=auto counts the pixels of data.{split}, which is not set.")
        settings = self._config.data.model_dump_json(exclude={"augment", "crop_size", "mean", "std"})
        return count_pixels(pairs, len(self._layout.classes), settings + split)

    def check(self, splits: list[str]) -> None:
        data, evaluation = self._config.data, self._config.eval
        expects_files = "train" in splits and not self._has_own_dataset
        if expects_files and self._layout.pairs("train") is None:
            raise InputError("Set data.train.images and data.train.masks, or data.layout and data.root.")
        for split in splits:
            if data.layout == "shapes" or not (pairs := self._layout.pairs(split)):
                continue
            ignored, background, *others = self.pixel_counts(split)
            mask = pairs.files()[-1]
            if split == "train" and ignored and background and not any(others) and data.ignore_index == 255:
                raise InputError(
                    f"The masks, such as {mask}, hold only 0 and 255, and 255 is data.ignore_index: their whole "
                    'foreground would be ignored. Set "data.label_map={255: 1}".'
                )
            if split == "train" and not background and not any(others):
                raise InputError(f"Every pixel of every mask, such as {mask}, is ignored. Check data.ignore_index.")
        if expects_files and evaluation.enabled and self._layout.pairs(evaluation.split) is None:
            logging.getLogger("raynpu").warning("data.%s is not set, so nothing is evaluated.", evaluation.split)

    def files(self, splits: list[str]) -> list[str]:
        return [str(file) for split in splits if (pairs := self._layout.pairs(split)) for file in pairs.files()]

    def digests(self) -> dict[str, str]:
        """The pixels of each class, which nearly any change to a mask moves."""
        pairs = self._layout.pairs("train")
        if not pairs or not pairs.files():
            return {}
        counts = self.pixel_counts("train").tolist()
        return {os.path.commonpath(pairs.files()): xxhash.xxh3_64_hexdigest(str(counts).encode())}
