"""Forms of a 3x3 convolution that give the same results sooner on a CPU."""

import torch
from torch import Tensor
from torch.nn import functional

from raynpu.kernels import plain
from raynpu.kernels.cpu import matmul

_MANY_CHANNELS, _FEW_PIXELS = 512, 128


def conv3x3(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """On few pixels, oneDNN spends its time rearranging the weight. A matrix product takes it as it is."""
    channels, height, width = values.shape[1:]
    if channels < _MANY_CHANNELS or height * width > _FEW_PIXELS:
        return plain.conv3x3(values, weight, bias)
    padded = functional.pad(values.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    patches = torch.cat([padded[:, y : y + height, x : x + width] for y in range(3) for x in range(3)], -1)
    return matmul.linear(patches, weight.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)


def upsampled_conv3x3(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each stored pixel reaches 4x4 outputs, so it takes 16 products where its four copies would take 36."""
    along_one_axis = weight.new_tensor([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]])
    summed_taps = torch.kron(along_one_axis, along_one_axis) @ weight.flatten(2).permute(1, 2, 0).contiguous()
    return torch.conv_transpose2d(values, summed_taps.unflatten(1, (4, 4)).permute(0, 3, 1, 2), bias, 2, 1)
