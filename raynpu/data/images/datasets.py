"""Sequences of an upright RGB image with its labels."""

from __future__ import annotations

import random
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from raynpu.data.images.coco import Annotations
from raynpu.data.images.readers import MaskReader, aligned, read_image

Sample = tuple[Image.Image, np.ndarray]


class Pairs(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Sample: ...

    @abstractmethod
    def files(self) -> list[Path]:
        """Everything that the samples are read from."""


@dataclass(frozen=True)
class FilePairs(Pairs):
    paths: list[tuple[Path, Path]]
    reader: MaskReader
    exif: str

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Sample:
        image, orientation = read_image(self.paths[index][0])
        labels, is_upright = self.reader.read(self.paths[index][1])
        return image, aligned(labels, image, 1 if is_upright else orientation, self.exif, self.paths[index])

    def files(self) -> list[Path]:
        return [path for pair in self.paths for path in pair]


@dataclass(frozen=True)
class CocoPairs(Pairs):
    images: Path
    annotations: Annotations
    exif: str

    def __len__(self) -> int:
        return len(self.annotations.images)

    def __getitem__(self, index: int) -> Sample:
        path = self._image(index)
        image, orientation = read_image(path)
        return image, aligned(
            self.annotations.mask(index), image, orientation, self.exif, (path, self.annotations.path)
        )

    def files(self) -> list[Path]:
        return [self.annotations.path, *map(self._image, range(len(self)))]

    def _image(self, index: int) -> Path:
        # labelme on Windows writes backslashes.
        return self.images / self.annotations.images[index][0].replace("\\", "/")


@dataclass(frozen=True)
class Shapes(Pairs):
    """Circles, squares and triangles of any colour, so that only the form tells the class."""

    CLASSES = ("background", "circle", "square", "triangle")
    SIDE = 64

    split: str
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Sample:
        rng = random.Random(f"{self.split}/{range(self.count)[index]}")

        def color(least: int, most: int) -> tuple[int, ...]:
            return tuple(rng.randint(least, most) for _ in range(3))

        image, mask = Image.new("RGB", (self.SIDE, self.SIDE), color(0, 90)), Image.new("L", (self.SIDE, self.SIDE))
        for _ in range(rng.randint(2, 3)):
            label, radius = rng.randint(1, 3), rng.randint(10, 16)
            circle = (rng.randint(10, self.SIDE - 10), rng.randint(10, self.SIDE - 10), radius)
            for canvas, fill in ((image, color(110, 255)), (mask, label)):
                ImageDraw.Draw(canvas).regular_polygon(circle, (48, 4, 3)[label - 1], fill=fill)
        return image, np.asarray(mask, np.int16)

    def files(self) -> list[Path]:
        return []
