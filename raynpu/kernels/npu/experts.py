"""Ascend's fused operators for a mixture of experts. Within their limits, none waits for the device."""

import torch
import torch_npu
from torch import Tensor

from raynpu.kernels import grouped, plain
from raynpu.kernels.autocast import cast_like_autocast

# The operators' limits, from op-plugin's documents.
_MAX_GROUPS = 1024
_MAX_WIDTH = 65_535
_MAX_CHOICES = 16_777_214
_MAX_PER_TOKEN = 512
# The grouped product's `group_type`: the groups divide the left factor's rows, or the axis that is summed over.
_BY_ROWS = 0
_BY_INNER_AXIS = 2
_ONE_RESULT = 2
_CUMULATIVE = 0


def grouped_linear(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    groups, *widths = weights.shape
    # The operator tells a transposed factor by its strides, which say nothing at a width of one.
    if groups > _MAX_GROUPS or max(widths) > _MAX_WIDTH or min(widths) == 1:
        return plain.grouped_linear(rows, weights, counts)
    return grouped.linear_with(_product, cast_like_autocast(rows), cast_like_autocast(weights), counts, torch.int64)


def _product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return torch_npu.npu_grouped_matmul(
        [left],
        [right],
        group_list=ends,
        split_item=_ONE_RESULT,
        group_type=_BY_ROWS if right.ndim == 3 else _BY_INNER_AXIS,
        group_list_type=_CUMULATIVE,
    )[0]


def permute(tokens: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
    if not _is_within_limits(choices.numel(), choices.shape[1]):
        return plain.permute(tokens, choices)
    return torch_npu.npu_moe_token_permute(tokens, choices)


def unpermute(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    if not _is_within_limits(len(places), 1 if weights is None else weights.shape[1]):
        return plain.unpermute(rows, places, weights)
    return torch_npu.npu_moe_token_unpermute(rows, places.int(), probs=weights)


def _is_within_limits(choices: int, per_token: int) -> bool:
    return 0 < choices <= _MAX_CHOICES and per_token <= _MAX_PER_TOKEN
