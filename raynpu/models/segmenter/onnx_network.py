"""Exports the network alone as an ONNX graph, from normalised images of any size to logits."""

from __future__ import annotations

import copy
import logging
import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from raynpu.errors import InputError
from raynpu.models.segmenter.architectures import SIZE_MULTIPLE, Segmenter
from raynpu.models.segmenter.export import Logits

if TYPE_CHECKING:
    from onnx import ModelProto

# The oldest that torch's exporter writes.
OPSET = 18


def size_multiple(model: nn.Module) -> int:
    """Returns the multiple to which the graph's caller must pad the sides of an image."""
    # torch cannot trace a dynamic size through the stock model's padding and strides.
    return SIZE_MULTIPLE if type(model) is Segmenter else 1


def export_network(model: nn.Module, bands: int) -> ModelProto:
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.AdaptiveAvgPool2d:
                setattr(parent, name, _AdaptivePool(child.output_size))
    example = torch.zeros(2, bands, 7 * SIZE_MULTIPLE, 9 * SIZE_MULTIPLE)
    free = torch.export.Dim.DYNAMIC
    chatty = logging.getLogger("torch.onnx")
    level = chatty.level
    chatty.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            network = _Unpadded(model) if type(model) is Segmenter else Logits(model)
            graph = torch.export.export(network.eval(), (example,), dynamic_shapes=({0: free, 2: free, 3: free},))
            program = torch.onnx.export(graph, opset_version=OPSET, verbose=False)
    except Exception as error:  # The exporters raise errors of many kinds.
        reason = " ".join(str(error.__cause__ or error).split())[:300]
        raise InputError(f"torch cannot write this model as ONNX for images of any size: {reason}") from None
    finally:
        chatty.setLevel(level)
    assert program is not None
    return program.model_proto


class _Unpadded(nn.Module):
    def __init__(self, model: Segmenter) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.on_padded(images)[0]


class _AdaptivePool(nn.Module):
    """Adaptive average pooling as two matrix products, since ONNX cannot pool any size to a given size."""

    def __init__(self, size: Any) -> None:
        super().__init__()
        self.size = (size, size) if isinstance(size, int) else tuple(size)

    def forward(self, values: Tensor) -> Tensor:
        if self.size == (1, 1):
            return values.mean((2, 3), keepdim=True)
        rows, columns = (_means(side, bins) for side, bins in zip(values.shape[-2:], self.size, strict=True))
        return rows @ values @ columns.T


def _means(side: int, bins: int) -> Tensor:
    """Returns the averaging matrix, [bins, side]. A bin takes every pixel that it overlaps."""
    pixels = torch.arange(side) * bins
    starts = torch.arange(bins)[:, None] * side
    overlaps = ((pixels + bins > starts) & (pixels < starts + side)).float()
    return overlaps / overlaps.sum(1, keepdim=True)
