"""Where each layout keeps its images and labels."""

from __future__ import annotations

import logging
from collections import Counter
from functools import cache, cached_property
from pathlib import Path

from raynpu.config.text import read_text
from raynpu.data.images import yolo
from raynpu.data.images.coco import Annotations
from raynpu.data.images.datasets import FilePair
from raynpu.data.images.folders import by_stem, find_files, paired, require_images, stem_in
from raynpu.data.images.labelme import Drawing, read_drawings
from raynpu.data.images.schema import DataConfig
from raynpu.errors import InputError

_FOLDERS = {"train": ("train", "Train", "default"), "val": ("val", "valid", "validation", "Validation")}
_FOLDERS["test"] = ("test", "Test")


class Listings:
    def __init__(self, data: DataConfig) -> None:
        self._data, self._follows_links = data, not data.legacy_reading
        # For each split, what its listing has left out.
        self.ignored: dict[str, Counter[str]] = {split: Counter() for split in _FOLDERS}
        self.files, self.drawings, self.annotations = cache(self._files), cache(self._drawings), cache(Annotations)
        self.coco_files = cache(self._coco_files)

    def kind(self, split: str) -> str | None:
        """What the split's labels are: "masks", "coco", "labelme", "yolo" or "shapes". None if there is no split."""
        layout, given = self._data.layout, getattr(self._data, split)
        if layout == "shapes":
            return layout
        if given:
            is_coco = given.masks.lower().endswith(".json")
            return "coco" if is_coco else layout if layout in ("coco", "labelme", "yolo") else "masks"
        if layout == "folders" or (split == "val" and self._data.val_fraction):
            return None
        if layout in ("coco", "labelme", "yolo"):
            return layout if split == "train" or self._has(split) else None
        return None if split == "test" else "masks"

    def _has(self, split: str) -> bool:
        if self._data.root is None:
            return False
        if self._data.layout == "yolo":
            return self.yolo.has(split)
        return bool(self.coco_files(split) if self._data.layout == "coco" else self._labelme_folder(split))

    def root(self, *inner: str) -> Path:
        """An archive's own top folder may or may not be part of `data.root`."""
        if self._data.root is None:
            raise InputError(f"data.layout={self._data.layout} needs data.root, the data set's folder.")
        root = Path(self._data.root)
        return next((root / name for name in inner if (root / name).is_dir()), root)

    @cached_property
    def yolo(self) -> yolo.Description:
        return yolo.Description(self.root())

    def _files(self, split: str) -> list[FilePair]:
        data, given, kind = self._data, getattr(self._data, split), self.kind(split)
        if kind == "labelme":
            return [FilePair(drawing.name, drawing.image, drawing.path) for drawing in self.drawings(split)]
        if kind == "coco":
            return self._coco(split)
        if kind == "yolo":
            found = self._yolo(split)
        elif data.layout == "cityscapes":
            found = self._cityscapes(split)
        elif given:
            found = self._paired(Path(given.images), Path(given.masks), split)
        elif data.layout == "ade20k":
            root, name = self.root("ADEChallengeData2016"), {"train": "training", "val": "validation"}[split]
            found = self._paired(root / "images" / name, root / "annotations" / name, split)
        else:
            return self._voc(split)
        return [FilePair(name, *paths) for name, paths in found.items()]

    def _paired(self, images: Path, masks: Path, split: str) -> dict[str, tuple[Path, Path]]:
        return paired(images, masks, self._data.mask_suffix, self._follows_links, self.ignored[split])

    def _by_stem(self, folder: Path) -> dict[str, Path]:
        return by_stem(folder, find_files(folder, follows_links=self._follows_links))

    def _cityscapes(self, split: str) -> dict[str, tuple[Path, Path]]:
        given = getattr(self._data, split)
        images = Path(given.images) if given else self.root() / "leftImg8bit" / split
        masks = Path(given.masks) if given else self.root() / "gtFine" / split
        found = require_images(images, self._follows_links)
        stems = [str(masks / path.relative_to(images)).rpartition("_leftImg8bit")[0] for path in found]
        has_label_ids = Path(f"{stems[0]}_gtFine_labelIds.png").exists()
        ending = "_gtFine_labelIds.png" if has_label_ids else "_gtFine_labelTrainIds.png"
        paths = [(image, Path(stem + ending)) for image, stem in zip(found, stems, strict=True)]
        for image, mask in paths:
            if not mask.exists():
                raise InputError(f"{image} has no mask: {mask} is missing.")
        return {image.relative_to(images).as_posix(): (image, mask) for image, mask in paths}

    def _voc(self, split: str) -> list[FilePair]:
        root = self.root("VOCdevkit/VOC2012", "VOC2012")
        masks, lists = self._by_stem(root / "SegmentationClass"), root / "ImageSets" / "Segmentation"
        stems = lines_of(lists / f"{split}.txt") if lists.is_dir() else list(masks)
        if not lists.is_dir() and split == "val":
            logging.getLogger("raynpu").warning("%s is missing, so the training images are evaluated too.", lists)
        if self._data.sbd and split == "train":
            folder = Path(self._data.sbd)
            extra = self._by_stem(folder) | {path.stem: path for path in sorted(folder.glob("*.mat"))}
            if not extra:
                raise InputError(f"data.sbd={folder} holds no masks.")
            # SBD labels most of VOC's validation images too.
            stems = sorted({*stems, *extra} - set(lines_of(lists / "val.txt") if lists.is_dir() else ()))
            masks = extra | masks
        images = self._by_stem(root / "JPEGImages")
        for stem in stems:
            if stem not in images or stem not in masks:
                raise InputError(
                    f"{stem} has no file in {root / ('SegmentationClass' if stem in images else 'JPEGImages')}."
                )
        return [FilePair(stem, images[stem], masks[stem]) for stem in stems]

    def _coco(self, split: str) -> list[FilePair]:
        if (found := self.coco_files(split)) is None:
            raise InputError(
                f"{self.root()} has no COCO file for {split}, such as annotations/instances_{split}2017.json. "
                f"Name it as data.{split}.masks, with data.{split}.images."
            )
        folder, annotations = found[0], self.annotations(found[1])
        if not annotations.has_unique_ids and not self._data.legacy_reading:
            raise InputError(f"{annotations.path} gives two images one id, so each would get the other's objects.")
        self.ignored[split]["annotations of images that are not listed"] += annotations.orphans
        # labelme on Windows writes backslashes.
        names = [str(image[0]).replace("\\", "/") for image in annotations.images]
        return [FilePair(name, folder / name, annotations.path) for name in names]

    def _coco_files(self, split: str) -> tuple[Path, Path] | None:
        """The folder of images, and the JSON file."""
        if given := getattr(self._data, split):
            return Path(given.images), Path(given.masks)
        root = self.root()
        if (root / "annotations.json").is_file() and split != "test":
            if split == "val":
                logging.getLogger("raynpu").warning("%s has one list, so the training images are evaluated too.", root)
            return root, root / "annotations.json"
        places = [(root / f"{split}2017", root / "annotations" / f"instances_{split}2017.json")]
        for name in _FOLDERS[split]:
            of_cvat = root / "images" / name if (root / "images" / name).is_dir() else root / "images"
            places += [(of_cvat, root / "annotations" / f"instances_{name}.json")]
            places += [(root / name, root / name / "_annotations.coco.json")]
        return next((place for place in places if place[1].is_file()), None)

    def _drawings(self, split: str) -> list[Drawing]:
        if given := getattr(self._data, split):
            return read_drawings(Path(given.images), Path(given.masks), self.ignored[split])
        folder = self._labelme_folder(split) or self.root()
        drawings = read_drawings(folder, folder, self.ignored[split])
        others = [part for name in _FOLDERS if name != split and (part := getattr(self._data, name))]
        held_out = [Path(part.masks) for part in others if Path(part.masks) != folder]
        return [drawing for drawing in drawings if not any(map(drawing.path.is_relative_to, held_out))]

    def _labelme_folder(self, split: str) -> Path | None:
        """The root is one split, unless it has a folder for training."""
        root = self.root()
        if not (root / "train").is_dir():
            return None
        return next((root / name for name in _FOLDERS[split] if (root / name).is_dir()), None)

    def _yolo(self, split: str) -> dict[str, tuple[Path, Path]]:
        if given := getattr(self._data, split):
            images = {stem_in(Path(given.images), path): path for path in require_images(Path(given.images))}
            found = {stem: (path, Path(given.masks, f"{stem}.txt")) for stem, path in images.items()}
        elif not (found := self.yolo.files(split)):
            raise InputError(f"{self.yolo.path} names no images for `{split}`.")
        without = [labels for _, labels in found.values() if not labels.exists()]
        if len(without) == len(found):
            raise InputError(f"No image of {split} has labels: {without[0]}, for one, is missing.")
        self.ignored[split]["missing label files, whose images are all background"] += len(without)
        return found


def lines_of(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]
