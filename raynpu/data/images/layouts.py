"""Where each layout keeps its images and masks."""

from __future__ import annotations

import logging
from functools import cache
from pathlib import Path

from raynpu.config.text import read_text
from raynpu.data.images import labels
from raynpu.data.images.coco import Annotations
from raynpu.data.images.datasets import CocoPairs, FilePairs, Pairs, Shapes
from raynpu.data.images.readers import MaskReader, image_files
from raynpu.data.images.schema import DataConfig
from raynpu.errors import InputError


class DatasetLayout:
    def __init__(self, data: DataConfig) -> None:
        self._data = data
        self._annotations = cache(
            lambda path: Annotations(path, data.classes if isinstance(data.classes, list) else None)
        )
        self.pairs = cache(self._pairs)
        self.classes = self._classes()
        if data.colors and len(data.colors) < len(self.classes):
            raise InputError(f"data.colors has {len(data.colors)} colours for {len(self.classes)} classes.")
        own = [color for _, color in labels.CITYSCAPES.values()] if data.layout == "cityscapes" else []
        generated = [labels.voc_color(label) for label in range(len(own), len(self.classes))]
        self.colors = data.colors or (own + generated)

    def _classes(self) -> list[str]:
        data = self._data
        if isinstance(data.classes, list):
            if len(set(data.classes)) < len(data.classes):
                raise InputError("data.classes names a class twice.")
            return data.classes
        built_in = {"cityscapes": list(labels.CITYSCAPES), "voc": labels.VOC, "shapes": list(Shapes.CLASSES)}
        own = built_in.get(data.layout)
        if data.layout == "voc" and data.root and (listing := Path(data.root, "class_names.txt")).is_file():
            own = _lines(listing)
        if data.layout == "coco" or any(
            part and part.masks.lower().endswith(".json") for part in (data.train, data.val)
        ):
            path = self._coco_files("val" if data.val or not data.train else "train")[1]
            own = self._annotations(path).classes
            if data.classes not in (None, len(own)):
                raise InputError(f"data.classes={data.classes}, and {path} gives {len(own)} with the background.")
        if data.classes:
            count = data.classes
        elif data.layout == "ade20k":
            count = 150
        elif own:
            count = len(own)
        else:
            raise InputError("Set data.classes to the number of classes, or to a list of their names.")
        return own if own and len(own) == count else [str(label) for label in range(count)]

    def _pairs(self, split: str) -> Pairs | None:
        data, given = self._data, getattr(self._data, split)
        if data.layout == "shapes":
            return Shapes(split, 2048 if split == "train" else 64)
        if not given and (data.layout == "folders" or split == "test"):
            return None
        if (given and given.masks.lower().endswith(".json")) or data.layout == "coco":
            images, annotations = self._coco_files(split)
            return CocoPairs(images, self._annotations(annotations), self._exif)
        if data.layout == "cityscapes":
            return self._cityscapes(split)
        if data.layout == "ade20k":
            root = self._root("ADEChallengeData2016")
            name = {"train": "training", "val": "validation"}.get(split, split)
            folders = (given.images, given.masks) if given else (root / "images" / name, root / "annotations" / name)
            return self._files(_paired(*map(Path, folders)), labels.ADE20K_LABELS)
        return self._files(_paired(Path(given.images), Path(given.masks)) if given else self._voc(split))

    @property
    def _exif(self) -> str:
        """The published data sets were labelled on their images as stored."""
        if self._data.exif == "auto" and self._data.layout in ("cityscapes", "ade20k"):
            return "stored"
        return self._data.exif

    def _files(self, paths: list[tuple[Path, Path]], label_map: dict[int, int] | None = None) -> FilePairs:
        data = self._data
        colors = data.colors or None
        if colors is None and data.layout == "voc":
            colors = [*self.colors, labels.VOC_BORDER]
        reader = MaskReader(len(self.classes), data.ignore_index, (label_map or {}) | data.label_map, colors)
        return FilePairs(paths, reader, self._exif)

    def _root(self, *inner: str) -> Path:
        """An archive's own top folder may or may not be part of `data.root`."""
        if self._data.root is None:
            raise InputError(f"data.layout={self._data.layout} needs data.root, the data set's folder.")
        root = Path(self._data.root)
        return next((root / name for name in inner if (root / name).is_dir()), root)

    def _cityscapes(self, split: str) -> FilePairs:
        given = getattr(self._data, split)
        images = Path(given.images) if given else self._root() / "leftImg8bit" / split
        masks = Path(given.masks) if given else self._root() / "gtFine" / split
        found = _require_images(images)
        stems = [str(masks / path.relative_to(images)).rpartition("_leftImg8bit")[0] for path in found]
        has_label_ids = Path(f"{stems[0]}_gtFine_labelIds.png").exists()
        ending = "_gtFine_labelIds.png" if has_label_ids else "_gtFine_labelTrainIds.png"
        paths = [(image, Path(stem + ending)) for image, stem in zip(found, stems, strict=True)]
        for image, mask in paths:
            if not mask.exists():
                raise InputError(f"{image} has no mask: {mask} is missing.")
        return self._files(paths, labels.CITYSCAPES_LABEL_IDS if has_label_ids else None)

    def _voc(self, split: str) -> list[tuple[Path, Path]]:
        root = self._root("VOCdevkit/VOC2012", "VOC2012")
        masks, lists = _by_stem(root / "SegmentationClass"), root / "ImageSets" / "Segmentation"
        stems = _lines(lists / f"{split}.txt") if lists.is_dir() else list(masks)
        if not lists.is_dir() and split == "val":
            logging.getLogger("raynpu").warning("%s is missing, so the training images are evaluated too.", lists)
        if self._data.sbd and split == "train":
            folder = Path(self._data.sbd)
            extra = _by_stem(folder) | {path.stem: path for path in sorted(folder.glob("*.mat"))}
            if not extra:
                raise InputError(f"data.sbd={folder} holds no masks.")
            # SBD labels most of VOC's validation images too.
            stems = sorted({*stems, *extra} - set(_lines(lists / "val.txt") if lists.is_dir() else ()))
            masks = extra | masks
        images = _by_stem(root / "JPEGImages")
        for stem in stems:
            if stem not in images or stem not in masks:
                raise InputError(
                    f"{stem} has no file in {root / ('SegmentationClass' if stem in images else 'JPEGImages')}."
                )
        return [(images[stem], masks[stem]) for stem in stems]

    def _coco_files(self, split: str) -> tuple[Path, Path]:
        if given := getattr(self._data, split):
            return Path(given.images), Path(given.masks)
        root = self._root()
        if (root / "annotations.json").is_file():
            if split == "val":
                logging.getLogger("raynpu").warning("%s has one list, so the training images are evaluated too.", root)
            return root, root / "annotations.json"
        return root / f"{split}2017", root / "annotations" / f"instances_{split}2017.json"


def _lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def _require_images(folder: Path) -> list[Path]:
    if not (found := image_files(folder)):
        raise InputError(f"{folder} holds no images.")
    return found


def _by_stem(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in image_files(folder):
        if (other := found.setdefault(str(path.relative_to(folder).with_suffix("")), path)) != path:
            raise InputError(f"{other} and {path} have the same stem, so they cannot be paired.")
    return found


def _paired(images: Path, masks: Path) -> list[tuple[Path, Path]]:
    _require_images(images)
    of_images, of_masks = _by_stem(images), _by_stem(masks)
    if missing := [path for stem, path in of_images.items() if stem not in of_masks]:
        others = f" Nor have {len(missing) - 1} other images." if len(missing) > 1 else ""
        raise InputError(f"{missing[0]} has no mask of the same stem in {masks}.{others}")
    return [(path, of_masks[stem]) for stem, path in of_images.items()]
