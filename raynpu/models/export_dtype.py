"""Narrows weights for `raynpu export --dtype`."""

import torch
from torch import Tensor, nn

from raynpu.errors import InputError


def in_dtype(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """fp32 leaves a tensor as it was trained, and so does any type an integer one."""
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


def model_in_dtype(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        tensor.data = in_dtype(name, tensor.data, dtype)
    return model
