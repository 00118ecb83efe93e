"""Narrowing by hand, for the operators that autocast does not know and the tensors that it would narrow often."""

import torch
from torch import Tensor


def as_under_autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else tensor
