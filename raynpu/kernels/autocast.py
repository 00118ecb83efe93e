"""Explicit casts, for operators that autocast does not cover and for tensors that it would cast repeatedly."""

import torch
from torch import Tensor


def cast_like_autocast(tensor: Tensor) -> Tensor:
    """Casts the tensor to the autocast dtype, if autocast is enabled on its device."""
    device = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else tensor
