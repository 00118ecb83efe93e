"""Casts weights for `raynpu export --dtype`."""

import torch
from torch import Tensor, nn

from raynpu.errors import InputError


def cast_for_export(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts a tensor, and refuses an overflow. Integer tensors, and all tensors for fp32, are returned unchanged."""
    if dtype == torch.float32 or not tensor.is_floating_point():
        return tensor
    narrow = tensor.to(dtype)
    # A mask may hold infinities on purpose.
    if (overflows := narrow.isinf() & tensor.isfinite()).any():
        raise InputError(
            f"{name} holds {float(tensor[overflows].abs().max()):.6g}, and this --dtype ends at "
            f"{torch.finfo(dtype).max:.6g}. Use {'bf16 or fp32' if dtype == torch.float16 else 'fp32'}."
        )
    return narrow


def cast_model_for_export(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Casts the model's parameters and buffers in place, and returns the model."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        tensor.data = cast_for_export(name, tensor.data, dtype)
    return model
