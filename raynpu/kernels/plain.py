"""Operators that a device may offer in fused form, and the plain forms that define them."""

import torch
from torch import Tensor
from torch.nn import functional


def rms_norm(values: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = values.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(values.dtype)


def rotary(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`values` is [batch, heads, tokens, width]; `cos` and `sin` are [1, 1, tokens, width]."""
    first, second = values.chunk(2, dim=-1)
    return values * cos + torch.cat([-second, first], dim=-1) * sin


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """One loss for each row. Every target is a valid class."""
    return functional.cross_entropy(logits.float(), targets, reduction="none")
