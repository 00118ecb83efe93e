"""Fused attention, for a batch of equal lengths and for packed sequences.

The backward pass uses the statistics that the forward pass has written, as the chip's does.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from emulated_chip.faults import spoil_fused
from emulated_chip.operators.random import kept_by
from emulated_chip.operators.registry import Out, operator, wide

_DEFAULT_MASK, _ALL_MASK, _LEFT_UP_CAUSAL, _RIGHT_DOWN_CAUSAL, _BAND = range(5)
_MASK_SIDE = 2048


@dataclass(frozen=True)
class _Attention:
    """Its tensors are [batch, heads, tokens, width]."""

    mask: Any
    scale: float
    before: int
    after: int
    mode: int
    drop_mask: Any
    kept: float

    def forward(self, query, key, value, row_max, row_sum, out):
        scores = self._scores(query, key)
        largest = scores.amax(-1, keepdim=True)
        weights = (scores - largest).exp()
        total = weights.sum(-1, keepdim=True)
        # The chip keeps eight copies of each row's statistics.
        row_max.copy_(largest)
        row_sum.copy_(total)
        out.copy_(spoil_fused("npu_fusion_attention", self._dropped(weights / total) @ _for_each_head(value, query)))

    def backward(self, query, key, value, upstream, row_max, row_sum, result, of_query, of_key, of_value):
        weights = (self._scores(query, key) - row_max[..., :1]).exp() / row_sum[..., :1]
        upstream = wide(upstream)
        of_weights = self._dropped(upstream @ _for_each_head(value, query).mT)
        of_scores = self.scale * weights * (of_weights - (upstream * result).sum(-1, keepdim=True))
        of_query.copy_(spoil_fused("npu_fusion_attention:backward", of_scores @ _for_each_head(key, query)))
        for out, gradient in ((of_key, of_scores.mT @ wide(query)), (of_value, self._dropped(weights).mT @ upstream)):
            out.copy_(gradient.unflatten(1, (key.size(1), -1)).sum(2))

    def _scores(self, query, key):
        scores = self.scale * wide(query) @ _for_each_head(key, query).mT
        # Without a mask the mode is ignored.
        if self.mask is None:
            return scores
        return scores.masked_fill_(self._hidden(*scores.shape[2:]), torch.finfo(scores.dtype).min)

    def _hidden(self, rows, columns):
        mask = self.mask.bool()
        ahead = torch.arange(columns) - torch.arange(rows)[:, None]
        if self.mode in (_RIGHT_DOWN_CAUSAL, _BAND):
            ahead -= columns - rows
        if self.mode >= _LEFT_UP_CAUSAL:
            # The triangle is read rather than assumed, so that a wrong one gives a wrong result, as documented.
            beyond_diagonal = ahead - self.after if self.mode == _BAND else ahead
            mask = mask[_MASK_SIDE // 2][(_MASK_SIDE // 2 + beyond_diagonal).clamp(0, _MASK_SIDE - 1)]
        if self.mode in (_DEFAULT_MASK, _BAND):
            return mask | (ahead > self.after) | (ahead < -self.before)
        return mask

    def _dropped(self, weights):
        return weights if self.kept == 1 else weights * kept_by(self.drop_mask, weights.shape) / self.kept


def _for_each_head(shared, query):
    return wide(shared).repeat_interleave(query.size(1) // shared.size(1), 1)


def _by_heads(layout, *tensors):
    return [{"BNSD": tensor, "BSND": tensor.transpose(1, 2)}[layout] for tensor in tensors]


def _by_sequences(ends, *tensors):
    for start, end in pairwise([0, *ends]):
        if end > start:
            yield _by_heads("BSND", *(tensor[None, start:end] for tensor in tensors))


def _check_is_emulated(bias, mode, kept=1, has_equal_ends=True):
    if bias is not None or mode > _BAND or kept != 1 or not has_equal_ends:
        raise NotImplementedError("A bias, a prefix, and packed sequences with dropout or other keys are not emulated.")


# fmt: off
@operator("FlashAttentionScore")
def attention(
    query, key, value, bias, drop_mask, padding, mask, prefix,
    scale: float, kept: float, before: int, after: int, heads: int, layout: str, precision: int, mode: int,
    row_max: Out, row_sum: Out, softmax: Out, out: Out,
):
    _check_is_emulated(bias, mode)
    *inputs, result = _by_heads(layout, query, key, value, out)
    _Attention(mask, scale, before, after, mode, drop_mask, kept).forward(*inputs, row_max, row_sum, result)
    return [None] * 4


@operator("FlashAttentionScoreGrad")
def attention_backward(
    query, key, value, upstream, bias, drop_mask, padding, mask, row_max, row_sum, softmax, result, prefix,
    scale: float, kept: float, before: int, after: int, heads: int, layout: str, precision: int, mode: int,
    of_query: Out, of_key: Out, of_value: Out, of_bias: Out,
):
    inputs = _by_heads(layout, query, key, value, upstream)
    others = _by_heads(layout, result, of_query, of_key, of_value)
    _Attention(mask, scale, before, after, mode, drop_mask, kept).backward(*inputs, row_max, row_sum, *others)
    return [None] * 4


@operator("FlashAttentionVarLenScore")
def packed_attention(
    query, key, value, bias, drop_mask, padding, mask, prefix, query_ends, key_ends,
    scale: float, kept: float, before: int, after: int, heads: int, layout: str, precision: int, mode: int,
    row_max: Out, row_sum: Out, softmax: Out, out: Out,
):
    _check_is_emulated(bias, mode, kept, query_ends == key_ends)
    for sequence in _by_sequences(query_ends, query, key, value, row_max, row_sum, out):
        _Attention(mask, scale, before, after, mode, drop_mask, kept).forward(*sequence)
    return [None] * 4


@operator("FlashAttentionUnpaddingScoreGrad")
def packed_attention_backward(
    query, key, value, upstream, bias, drop_mask, padding, mask, row_max, row_sum, softmax, result, prefix,
    query_ends, key_ends,
    scale: float, kept: float, before: int, after: int, heads: int, layout: str, precision: int, mode: int,
    of_query: Out, of_key: Out, of_value: Out, of_bias: Out,
):
    tensors = query, key, value, upstream, row_max, row_sum, result, of_query, of_key, of_value
    for sequence in _by_sequences(query_ends, *tensors):
        _Attention(mask, scale, before, after, mode, drop_mask, kept).backward(*sequence)
    return [None] * 4
# fmt: on
