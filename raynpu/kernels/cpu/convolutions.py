"""A 3x3 convolution of an upsampled feature map, without creating the upsampled map."""

import torch
from torch import Tensor


def upsampled_conv3x3(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes `plain.upsampled_conv3x3` as one transposed 4x4 convolution.

    Each input pixel reaches 4x4 outputs, so it takes 16 products where its four copies would take 36.
    """
    along_one_axis = weight.new_tensor([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]])
    summed_taps = torch.kron(along_one_axis, along_one_axis) @ weight.flatten(2).permute(1, 2, 0).contiguous()
    return torch.conv_transpose2d(values, summed_taps.unflatten(1, (4, 4)).permute(0, 3, 1, 2), bias, 2, 1)
