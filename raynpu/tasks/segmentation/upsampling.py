"""A U-Net block doubles its input by repeating pixels, and then convolves. That is one transposed convolution.

Each stored pixel reaches 4x4 outputs, so it takes 16 products where its four copies would take 36.
"""

from functools import partial
from typing import Any

import torch
from segmentation_models_pytorch.decoders.unet.decoder import UnetDecoderBlock
from torch import Tensor, nn
from torch.nn import functional


def fold_upsampling(model: nn.Module) -> None:
    for block in model.modules():
        is_plain = type(block) is UnetDecoderBlock and isinstance(block.attention1.attention, nn.Identity)
        if is_plain and block.interpolation_mode == "nearest":
            block.forward = partial(_decode, block)  # type: ignore[method-assign]
            convolution = block.get_submodule("conv1.0")
            convolution.forward = partial(_convolve, convolution)  # type: ignore[method-assign]


def _decode(block: Any, coarse: Tensor, height: int, width: int, skip_connection: Tensor | None = None) -> Tensor:
    channels, rows, columns = coarse.shape[1:]
    # On a small map with many channels, widening the kernel costs more than it saves.
    if not coarse.is_cpu or (height, width) != (2 * rows, 2 * columns) or height * width < channels:
        return UnetDecoderBlock.forward(block, coarse, height, width, skip_connection)
    convolution, norm, activation = block.conv1
    return block.conv2(activation(norm(convolution(skip_connection, coarse))))


def _convolve(convolution: nn.Conv2d, fine: Tensor | None, coarse: Tensor | None = None) -> Tensor:
    """The convolution of `coarse`, doubled, beside `fine`. Sharded weights are whole only within this call."""
    weight, bias = convolution.weight, convolution.bias
    if coarse is None:
        assert fine is not None
        return functional.conv2d(fine, weight, bias, padding=1)
    channels = coarse.shape[1]
    summed_taps = functional.avg_pool2d(weight[:, :channels], 2, stride=1, padding=1, divisor_override=1)
    result = torch.conv_transpose2d(coarse, summed_taps.flip(2, 3).transpose(0, 1), bias, stride=2, padding=1)
    return result if fine is None else result + functional.conv2d(fine, weight[:, channels:], padding=1)
