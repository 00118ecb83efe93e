"""The spec of a segmentation model: an encoder and a decoder, with whatever the user's `build_model` makes of them."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raynpu.config.schema import Config
from raynpu.data.batch_layout import BatchLayout
from raynpu.data.images.schema import as_pair
from raynpu.errors import InputError
from raynpu.kernels.interface import Kernels
from raynpu.models.changes import changed_modules
from raynpu.models.segmenter import export
from raynpu.models.segmenter.apply_kernels import apply_kernels
from raynpu.models.segmenter.architectures import POOLS_TO_A_PIXEL, Segmenter
from raynpu.models.segmenter.norms import convert_norms
from raynpu.models.spec import ModelSpec


class SegmenterSpec(ModelSpec):
    channels_last = True

    def __init__(
        self,
        config: Config[Any, Any],
        build: Callable[[], nn.Module],
        blocks: Callable[[nn.Module], list[nn.Module]],
        classes: int,
        is_overridden: bool,
    ) -> None:
        super().__init__(config, lambda: self._with_norms(build()), blocks)
        self._classes, self._is_overridden = classes, is_overridden
        self._needs_pretrained, self._has_built_stock = True, False
        self._stock_weights: Mapping[str, Tensor] | None = None
        # A view of the user's own may need the strides that torch gives by default.
        self.channels_last = not is_overridden

    def build_stock(self) -> nn.Module:
        """The model that the config describes, for the task's `build_model`."""
        options, self._has_built_stock = self.config.model, True
        model = self._with_norms(Segmenter(options, self._classes, options.pretrained and self._needs_pretrained))
        if self._stock_weights is not None:
            model.load_state_dict(dict(self._stock_weights), strict=False)
        return model

    def start(
        self, needs_pretrained: bool = True, stock_weights: Mapping[str, Tensor] | None = None
    ) -> tuple[nn.Module, Mapping[str, Tensor]]:
        self._stock_weights = stock_weights
        try:
            return super().start(needs_pretrained)
        finally:
            self._stock_weights = None

    def _with_norms(self, model: nn.Module) -> nn.Module:
        """The BatchNorm layers that the user adds follow `model.norm` too."""
        if isinstance(model, nn.Module):
            convert_norms(model, self.config.model, exact_on_cpu=self.config.engine.fused_ops)
        return model

    def _build_unloaded(self) -> nn.Module:
        self._needs_pretrained = False
        try:
            return self._build()
        finally:
            self._needs_pretrained = True

    def _unloaded_stock(self) -> nn.Module:
        return self._with_norms(Segmenter(self.config.model, self._classes, pretrained=False))

    def stock_model(self) -> nn.Module | None:
        _ = self.meta_model
        with torch.device("meta"):
            return self._unloaded_stock() if self._is_overridden and self._has_built_stock else None

    def lacking(self, model: nn.Module, weights: Container[str]) -> list[str]:
        # An export leaves out the auxiliary head, which serves training alone.
        return [name for name in super().lacking(model, weights) if not name.startswith("aux_head.")]

    def check_batches(self, layout: BatchLayout) -> None:
        model = self.config.model
        sizes = np.array([[len(slots) for slots in layout.slots(rank)] for rank in range(layout.workers)])
        together = sizes.min() if model.norm == "batch" else sizes.sum(0).min()
        is_one_pixel = model.arch in POOLS_TO_A_PIXEL or max(as_pair(self.config.data.crop_size)) <= 32
        if model.norm != "group" and is_one_pixel and together < 2:
            raise InputError(
                f"model.arch={model.arch} normalises features of one pixel, which takes two images at once, and a "
                "micro-batch here has one.\nRaise train.batch_size or train.micro_batch_size, or change model.norm."
            )

    def architecture(self) -> dict[str, Any]:
        return {"model.arch": self.config.model.arch, "model.output_stride": self.config.model.output_stride or 16}

    def _output_layers(self, model: nn.Module) -> list[nn.Module]:
        heads = [getattr(model, name, None) for name in ("segmentation_head", "aux_head")]
        return [head for head in heads if head is not None]

    def roles(self, model: nn.Module) -> dict[str, Any]:
        if self.config.model.head_lr_factor != 1 and not hasattr(model, "encoder"):
            raise InputError(
                f"model.head_lr_factor needs a model with an `encoder`, which {type(model).__name__} lacks."
            )
        return super().roles(model)

    def _rate_factor(self, parameter_name: str) -> float:
        return 1.0 if parameter_name.startswith("encoder.") else float(self.config.model.head_lr_factor)

    def apply_kernels(self, model: nn.Module, kernels: Kernels, undo: ExitStack) -> list[str]:
        apply_kernels(model, kernels)
        return []

    def checkpoint_activations(self, model: Any) -> None:
        if self.config.engine.activation_checkpointing == "selective":
            raise InputError("engine.activation_checkpointing=selective is for language models. Set it to true.")
        if self.config.model.norm in ("sync", "batch"):
            raise InputError(
                "engine.activation_checkpointing would run BatchNorm twice. Set model.norm=frozen or group."
            )
        timm_model = getattr(getattr(model, "encoder", None), "model", None)
        if not hasattr(timm_model, "set_grad_checkpointing"):
            super().checkpoint_activations(model)
        model.encoder.model.set_grad_checkpointing(True)

    def export(self, weights: Mapping[str, Tensor], folder: Path, dtype: torch.dtype = torch.float32) -> None:
        model, options = self.restore(weights), self.config.model
        is_changed = self._is_overridden and bool(changed_modules(model, self._unloaded_stock()))
        if is_changed or options.arch == "fcn" or options.norm == "group" or options.encoder_norm_eps:
            export.save_graph(model, as_pair(self.config.data.crop_size), folder, dtype)
        else:
            export.save_for_library(model, options, self._classes, folder, dtype)
