"""torch's variable-length FlashAttention and grouped product. Each is used only after it has matched its reference."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

from raynpu.kernels import grouped, plain
from raynpu.kernels.autocast import cast_like_autocast
from raynpu.kernels.checking import Operator
from raynpu.kernels.varlen import Ends, attend_in_groups, lengths_of

# FlashAttention's limits. Each document takes a place along one axis of the kernel's grid, and offsets are int32.
_MAX_HEAD_WIDTH = 256
_HEAD_MULTIPLE = 8
_MAX_DOCUMENTS = 65_535
_MAX_TOKENS = 2**31 - 1
_MIN_CAPABILITY = 8
# The grouped product's limits. It takes bf16 only, and each row must start at a multiple of 16 bytes.
_MAX_GROUPS = 1023
_ROW_MULTIPLE = 8


def is_available(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype != torch.float32 and torch.cuda.get_device_capability(device)[0] >= _MIN_CAPABILITY


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, ends: Ends, scale: float, window: int | None, dropout: float
) -> Tensor:
    width = query.shape[-1]
    has_kernel = query.dtype != torch.float32 and width <= _MAX_HEAD_WIDTH and width % _HEAD_MULTIPLE == 0
    if dropout or not has_kernel or value.shape != key.shape:
        return plain.varlen_attention(query, key, value, ends, scale, window, dropout)

    def attend(query: Tensor, key: Tensor, value: Tensor, ends: Ends) -> Any:
        bounds = _bounds_on(query.device, ends)
        longest = max(lengths_of(ends))
        # The left side counts the keys before a query's own, and -1 stands for all of them.
        sides = (-1 if window is None else window - 1, 0)
        is_grouped = query.shape[1] != key.shape[1]
        return varlen_attn(
            query, key, value, bounds, bounds, longest, longest, scale=scale, window_size=sides, enable_gqa=is_grouped
        )

    return attend_in_groups(attend, (query, key, value), ends, _MAX_DOCUMENTS, _MAX_TOKENS)


@lru_cache(maxsize=4)
def _bounds_on(device: torch.device, ends: Ends) -> Tensor:
    """Returns the documents' cumulative offsets on the device. They are cached, so one copy serves all layers."""
    # A copy from pinned memory does not wait for the device.
    bounds = torch.tensor((0, *ends), dtype=torch.int32, pin_memory=device.type == "cuda")
    return bounds.to(device, non_blocking=True)


def grouped_linear(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    rows = cast_like_autocast(rows)
    weights = cast_like_autocast(weights)
    groups, *widths = weights.shape
    # In an engine's flat buffer, a weight may start anywhere. The compiler cannot trace `storage_offset`.
    offsets = [] if torch.compiler.is_compiling() else [rows.storage_offset(), weights.storage_offset()]
    if rows.dtype != torch.bfloat16 or groups > _MAX_GROUPS or any(n % _ROW_MULTIPLE for n in [*widths, *offsets]):
        return plain.grouped_linear(rows, weights, counts)
    return grouped.linear_with(_grouped_product, rows, weights, counts)


def _grouped_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return functional.grouped_mm(left, right, offs=ends)


FUSED: dict[str, Operator] = {"varlen_attention": varlen_attention, "grouped_linear": grouped_linear}
