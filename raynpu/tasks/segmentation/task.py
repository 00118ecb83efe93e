"""A class for every pixel."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from raynpu.config.schema import Config
from raynpu.data.batch_layout import BatchLayout
from raynpu.data.images import schema
from raynpu.data.images.augment import augment
from raynpu.data.images.datasets import Pairs, Sample
from raynpu.data.images.layouts import DatasetLayout
from raynpu.data.images.pixel_counts import balancing_weights, count_pixels
from raynpu.data.images.readers import IGNORED
from raynpu.errors import InputError
from raynpu.kernels.cpu.convolutions import tune_convolutions
from raynpu.kernels.interface import Kernels
from raynpu.models.segmenter import architectures as models
from raynpu.models.segmenter.inference import probabilities
from raynpu.models.segmenter.schema import ModelConfig
from raynpu.tasks.base import Task
from raynpu.tasks.segmentation import losses, reports

_OVERLAYS = 4


class SegmentationTask(Task):
    ModelConfig = ModelConfig
    DataConfig = schema.DataConfig
    best_metric, higher_is_better = "miou", True
    _saves_best = _channels_last = True

    def __init__(self, config: Config[ModelConfig, schema.DataConfig]) -> None:
        super().__init__(config)
        if config.eval.benchmark or config.eval.stride:
            raise InputError("eval.benchmark and eval.stride are for task=lm.")
        self.layout = DatasetLayout(config.data)
        self.classes = self.layout.classes
        self._augment = partial(augment, config.data)
        self._constants: dict[tuple[str, torch.device], Tensor] = {}

    def build_model(self) -> nn.Module:
        return models.Segmenter(
            self.config.model, len(self.classes), self.config.model.pretrained and self._starts_fresh
        )

    def dataset(self, split: str) -> Pairs | None:
        return self.layout.pairs(split)

    def collate(self, samples: list[Sample]) -> dict[str, Any]:
        """Images stay bytes until they are on the device. Those of different sizes stay in a list."""
        batch = {"images": [np.array(image) for image, _ in samples], "labels": [labels for _, labels in samples]}
        if len({labels.shape for _, labels in samples}) == 1:
            return {name: torch.from_numpy(np.stack(arrays)) for name, arrays in batch.items()}
        return {name: [torch.tensor(array) for array in arrays] for name, arrays in batch.items()}

    def count_targets(self, batch: dict[str, Tensor]) -> dict[str, int]:
        return losses.count_targets(batch["labels"])

    def loss(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        options, labels = self.config.model, batch["labels"]
        weights = self._constant("class_weights", self._class_weights, labels.device) if self._class_weights else None
        main, *auxiliary = (
            losses.loss_sums(logits, labels, options.loss, weights)
            for logits in model(self._normalized(batch["images"]))
        )
        return {
            term: total + options.aux_weight * sum(sums[term] for sums in auxiliary) for term, total in main.items()
        }

    def evaluate(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Tensor]:
        classes = len(self.classes)
        confusion, loss = torch.zeros(classes * classes, dtype=torch.int64), torch.zeros((), dtype=torch.float64)
        for image, labels in zip(batch["images"], batch["labels"], strict=True):
            chances = self._probabilities(model, image)
            of_truth = chances.gather(0, labels.long().clamp(min=0)[None])[0]
            loss -= (of_truth.clamp(min=1e-30).log() * (labels != IGNORED)).sum().cpu()
            truth, predicted = labels.cpu().long(), chances.argmax(0).cpu()
            confusion += torch.bincount((truth * classes + predicted)[truth != IGNORED], minlength=classes * classes)
        return {"confusion": confusion.view(classes, classes), "loss": loss}

    def summarize(self, sums: dict[str, Tensor]) -> dict[str, float]:
        loss = float(sums["loss"]) / max(int(sums["confusion"].sum()), 1)
        return {"loss": loss, **reports.metrics(sums["confusion"].numpy(), self.classes)}

    def predict(self, model: nn.Module, image: Tensor) -> np.ndarray:
        """The class of each pixel of an image of bytes, [height, width, 3]."""
        return self._probabilities(model, image).argmax(0).cpu().numpy()

    def fingerprint(self) -> str:
        """From decoded labels and image sizes. JPEG decoders differ between machines in the last bit."""
        pairs, digest = self.dataset("train"), xxhash.xxh3_64()
        assert pairs is not None
        for index in range(0, len(pairs), -(-len(pairs) // 16)):
            image, labels = pairs[index]
            digest.update(repr(image.size).encode() + labels.astype("<i2").tobytes())
        # Training needs the class weights next, and counting them must not hold up a collective.
        _ = self._class_weights
        return f"{len(pairs)} images, {digest.hexdigest()}"

    def _probabilities(self, model: nn.Module, image: Tensor) -> Tensor:
        return probabilities(lambda view: model(view)[0], self._normalized(image[None]), self.config.eval)

    def _normalized(self, images: Tensor) -> Tensor:
        """Permuting leaves the channels last in memory, which is the faster layout for convolutions."""
        data = self.config.data
        mean, std = (self._constant(name, getattr(data, name), images.device) for name in ("mean", "std"))
        return ((images / 255 - mean) / std).permute(0, 3, 1, 2)

    def _constant(self, name: str, values: Any, device: torch.device) -> Tensor:
        if (name, device) not in self._constants:
            self._constants[name, device] = torch.tensor(values, dtype=torch.float32).to(device)
        return self._constants[name, device]

    @cached_property
    def _class_weights(self) -> list[float] | None:
        weights = self.config.model.loss.class_weights
        if weights == "auto":
            return balancing_weights(self._pixels("train")[1:])
        if weights is not None and len(weights) != len(self.classes):
            raise InputError(f"model.loss.class_weights has {len(weights)} weights for {len(self.classes)} classes.")
        return list(weights) if weights else None

    def _pixels(self, split: str) -> np.ndarray:
        pairs = self.dataset(split)
        assert pairs is not None
        settings = self.config.data.model_dump_json(exclude={"augment", "crop_size", "mean", "std"})
        return count_pixels(pairs, len(self.classes), settings + split)

    def _check_data(self, splits: list[str]) -> None:
        data = self.config.data
        if "train" in splits and self.dataset("train") is None:
            raise InputError("Set data.train.images and data.train.masks, or data.layout and data.root.")
        for split in splits:
            if data.layout == "shapes" or not (pairs := self.dataset(split)):
                continue
            ignored, background, *others = self._pixels(split)
            mask = pairs.files()[-1]
            if split == "train" and ignored and background and not any(others) and data.ignore_index == 255:
                raise InputError(
                    f"The masks, such as {mask}, hold only 0 and 255, and 255 is data.ignore_index: their whole "
                    'foreground would be ignored. Set "data.label_map={255: 1}".'
                )
            if split == "train" and not background and not any(others):
                raise InputError(f"Every pixel of every mask, such as {mask}, is ignored. Check data.ignore_index.")
        if "train" in splits and self.config.eval.enabled and self.dataset(self.config.eval.split) is None:
            logging.getLogger("raynpu").warning("data.%s is not set, so nothing is evaluated.", self.config.eval.split)

    def _data_files(self, splits: list[str]) -> list[str]:
        return [str(file) for split in splits if (pairs := self.dataset(split)) for file in pairs.files()]

    def _data_digests(self) -> dict[str, str]:
        """The pixels of each class, which nearly any change to a mask moves."""
        pairs = self.dataset("train")
        if not pairs or not pairs.files():
            return {}
        return {
            os.path.commonpath(pairs.files()): xxhash.xxh3_64_hexdigest(str(self._pixels("train").tolist()).encode())
        }

    def _check_layout(self, layout: BatchLayout) -> None:
        model = self.config.model
        sizes = np.array([[len(slots) for slots in layout.slots(rank)] for rank in range(layout.workers)])
        together = sizes.min() if model.norm == "batch" else sizes.sum(0).min()
        is_one_pixel = model.arch in models.POOLS_TO_A_PIXEL or max(schema.as_pair(self.config.data.crop_size)) <= 32
        if model.norm != "group" and is_one_pixel and together < 2:
            raise InputError(
                f"model.arch={model.arch} normalises features of one pixel, which takes two images at once, and a "
                "micro-batch here has one.\nRaise train.batch_size or train.micro_batch_size, or change model.norm."
            )

    def _outline(self) -> nn.Module:
        with torch.device("meta"):
            return models.Segmenter(self.config.model, len(self.classes), pretrained=False)

    def _architecture(self) -> dict[str, Any]:
        return {"model.arch": self.config.model.arch, "model.output_stride": self.config.model.output_stride or 16}

    def _output_layers(self, model: Any) -> list[nn.Module]:
        return [head for head in (model.segmentation_head, model.aux_head) if head]

    def _rate_factor(self, parameter_name: str) -> float:
        return 1.0 if parameter_name.startswith("encoder.") else float(self.config.model.head_lr_factor)

    def _checkpoint_activations(self, model: Any) -> None:
        if self.config.model.norm in ("sync", "batch"):
            raise InputError(
                "engine.activation_checkpointing would run BatchNorm twice. Set model.norm=frozen or group."
            )
        model.encoder.model.set_grad_checkpointing(True)

    @contextmanager
    def _tuned(self, model: nn.Module, kernels: Kernels) -> Iterator[list[str]]:
        tune_convolutions(model)
        yield []

    def _illustrate(self, run: Callable[[Any, Any], Any], sums: dict[str, Tensor], folder: Path) -> None:
        pairs, confusion = self.dataset(self.config.eval.split), sums["confusion"].numpy()
        assert pairs is not None
        reports.write_tables(confusion, self.classes, folder)
        reports.draw_confusion(confusion, self.classes, folder / "confusion.png")
        for index in range(0, len(pairs), -(-len(pairs) // _OVERLAYS)):
            image, truth = pairs[index]
            predicted = run(self.predict, torch.from_numpy(np.array(image)))
            reports.comparison(image, truth, predicted, self.layout.colors).save(folder / f"overlay-{index}.png")

    def _export(self, weights: Mapping[str, Tensor], folder: Path) -> None:
        model: Any = self._restore(weights)
        models.export(model, self.config.model, len(self.classes), schema.as_pair(self.config.data.crop_size), folder)
