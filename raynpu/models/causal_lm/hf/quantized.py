"""Turns weights that were published in fp8 or mxfp4 back into floats, with their scales."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from raynpu.config.layers import Tree
from raynpu.errors import InputError
from raynpu.models.causal_lm import transformers_private

REMEDY = "Start from the model's unquantized release, or dequantize it with transformers and `save_pretrained`."
# The endings of a weight's key and of its scales' key, by the `quant_method`.
_FP8_ENDINGS = (("", "_scale_inv"), (".weight", ".scale"), (".weight", ".qscale_weight"))
_ENDINGS = {"fp8": _FP8_ENDINGS, "mxfp8": _FP8_ENDINGS, "mxfp4": (("_blocks", "_scales"),)}
# These are for inputs in fp8, which training does not have.
_INPUT_SCALES = ("activation_scale", ".qscale_act")


class Parts(NamedTuple):
    """The stored keys from which one tensor is read."""

    values: str
    scales: str | None = None


@dataclass(frozen=True)
class Quantization:
    """How a model's files are quantized. `method` is None if they are not."""

    method: str | None = None
    block: Sequence[int] | None = None

    def parts(self, keys: Collection[str]) -> dict[str, Parts]:
        """Groups the stored keys by the key that each tensor would have without quantization."""
        if self.method is None:
            return {key: Parts(key) for key in keys}
        scales = {
            key: scale
            for key in keys
            for ending, scale_ending in _ENDINGS[self.method]
            if key.endswith(ending) and (scale := key.removesuffix(ending) + scale_ending) in keys
        }
        used = set(scales.values())
        return {
            key.removesuffix("_blocks") if key in scales else key: Parts(key, scales.get(key))
            for key in keys
            if key not in used and not key.endswith(_INPUT_SCALES)
        }

    def shape(self, stored: list[int], dtype: str) -> list[int]:
        """Returns a scaled tensor's shape as floats. A byte of four-bit values holds two."""
        if self.method == "mxfp4":
            experts, outputs, *blocks = stored
            return [experts, 2 * math.prod(blocks), outputs]
        return [*stored[:-1], 2 * stored[-1]] if dtype == "I8" else stored

    def to_floats(self, values: Tensor, scales: Tensor) -> Tensor:
        """Returns the tensor in fp32. Raises ValueError if the scales do not fit the values."""
        if self.method == "mxfp4":
            if values.dtype != torch.uint8 or values.ndim != 4 or values.shape[:-1] != scales.shape:
                raise ValueError(f"its blocks are {list(values.shape)} and its scales {list(scales.shape)}")
            return transformers_private.dequantize_mxfp4(values, scales)
        rows, columns = values.shape[-2:]
        if self.block and values.is_floating_point() and scales.ndim == values.ndim:
            height, width = self.block
            if scales.shape[-2:] == (math.ceil(rows / height), math.ceil(columns / width)):
                # The last blocks may be short, as in DeepSeek-V3. transformers would take all for equally large.
                padded = torch.nn.functional.pad(values.float(), (0, -columns % width, 0, -rows % height))
                return transformers_private.dequantize_fp8(padded, scales)[..., :rows, :columns].contiguous()
        return transformers_private.dequantize_fp8(values, scales)


def quantization_of(stated: Tree, source: str) -> Quantization:
    """Reads the quantization from a config.json's values, and refuses one that cannot be undone here."""
    sections = (stated, stated.get("text_config") or {})
    found = (section.get(name) for section in sections for name in ("quantization_config", "compression_config"))
    if not (settings := next(filter(None, found), None)):
        return Quantization()
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method not in tuple(_ENDINGS):
        raise InputError(f"{source} is quantized by the method {method}, and raynpu reads fp8 and mxfp4. {REMEDY}")
    # This is transformers' default.
    return Quantization(method, settings.get("weight_block_size", (128, 128)))
