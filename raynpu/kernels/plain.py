"""The reference for each operator of `Kernels`, in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

IGNORED = -100


def rms_norm(values: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = values.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(values.dtype)


def rotary(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`values` is [batch, heads, tokens, width]; `cos` and `sin` are [1 or batch, 1, tokens, width]."""
    first, second = values.chunk(2, dim=-1)
    return values * cos + torch.cat([-second, first], dim=-1) * sin


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """One loss for each row. Every target is a valid class."""
    return functional.cross_entropy(logits.float(), targets, reduction="none")


def linear(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(values, weight, bias)


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """All are [batch, heads, tokens, width], with equally many heads and tokens."""
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)


def linear_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """The output layer and the loss, summed over the rows whose target is not IGNORED."""
    logits = functional.linear(hidden, weight, bias).float()
    return functional.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")


def upsampled_conv3x3(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The convolution of a map whose pixels are repeated twice along each axis."""
    return functional.conv2d(functional.interpolate(values, scale_factor=2, mode="nearest"), weight, bias, padding=1)
