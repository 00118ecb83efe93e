"""Causal attention for short contexts on a CPU in fp32.

torch's kernel computes the masked half too, and the probabilities twice. Here each block of queries meets only the
keys up to its end, and the probabilities are kept for the backward pass.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from raynpu.distributed.torch_private import softmax_backward
from raynpu.kernels import plain
from raynpu.kernels.cpu.matmul import is_plain_fp32

_BLOCK = 64
# The probabilities grow with the square of the context. Up to here they add a quarter to a layer's activations.
_MAX_TOKENS_PER_WIDTH = 8


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    tokens, width = query.shape[2:]
    if tokens > _MAX_TOKENS_PER_WIDTH * width or key.shape != query.shape or not is_plain_fp32(query, key, value):
        return plain.causal_attention(query, key, value, scale)
    return _Attention.apply(query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), scale).view(query.shape)


@cache
def _causal_mask() -> Tensor:
    """Returns the additive causal mask of one block."""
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
            scores[:, :, -size:] += _causal_mask()[:size, :size]
            kept.append(scores.softmax(-1))
            results.append(torch.bmm(kept[-1], value[:, :end]))
        ctx.save_for_backward(query, key, value, *kept)
        ctx.scale = scale
        return torch.cat(results, 1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        grad_query = []
        grad_key = torch.zeros_like(key)
        grad_value = torch.zeros_like(value)
        for block, grad_output, probabilities in zip(
            query.split(_BLOCK, 1), upstream.split(_BLOCK, 1), kept, strict=True
        ):
            end = probabilities.shape[2]
            grad_scores = softmax_backward(torch.bmm(grad_output, value[:, :end].mT), probabilities)
            grad_query.append(torch.bmm(grad_scores, key[:, :end]))
            grad_key[:, :end] += torch.bmm(grad_scores.mT, block)
            grad_value[:, :end] += torch.bmm(probabilities.mT, grad_output)
        return torch.cat(grad_query, 1).mul_(ctx.scale), grad_key, grad_value, None
