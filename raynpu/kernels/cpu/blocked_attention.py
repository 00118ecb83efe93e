"""Causal attention for short contexts on a CPU in fp32.

torch's kernel computes the masked half too, and the probabilities twice. Here each block of queries meets only the
keys up to its end, and the probabilities are kept for the backward pass.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from raynpu.kernels import plain
from raynpu.kernels.cpu.matmul import is_plain_fp32

_BLOCK = 64
# The probabilities grow with the square of the context. Up to here they add a quarter to a layer's activations.
_MOST_TOKENS_PER_WIDTH = 8


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    tokens, width = query.shape[2:]
    if tokens > _MOST_TOKENS_PER_WIDTH * width or key.shape != query.shape or not is_plain_fp32(query, key, value):
        return plain.causal_attention(query, key, value, scale)
    return _Attention.apply(query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), scale).view(query.shape)


@cache
def _future() -> Tensor:
    return torch.full((_BLOCK, _BLOCK), -torch.inf).triu(1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query = query * scale
        kept = []
        results = []
        end = 0
        for block in query.split(_BLOCK, 1):
            size = block.shape[1]
            end += size
            scores = torch.bmm(block, key[:, :end].mT)
            scores[:, :, -size:] += _future()[:size, :size]
            kept.append(scores.softmax(-1))
            results.append(torch.bmm(kept[-1], value[:, :end]))
        ctx.save_for_backward(query, key, value, *kept)
        ctx.scale = scale
        return torch.cat(results, 1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        for_query = []
        for_key = torch.zeros_like(key)
        for_value = torch.zeros_like(value)
        for block, wanted, odds in zip(query.split(_BLOCK, 1), upstream.split(_BLOCK, 1), kept, strict=True):
            end = odds.shape[2]
            for_scores = torch._softmax_backward_data(torch.bmm(wanted, value[:, :end].mT), odds, -1, odds.dtype)
            for_query.append(torch.bmm(for_scores, key[:, :end]))
            for_key[:, :end] += torch.bmm(for_scores.mT, block)
            for_value[:, :end] += torch.bmm(odds.mT, wanted)
        return torch.cat(for_query, 1).mul_(ctx.scale), for_key, for_value, None
