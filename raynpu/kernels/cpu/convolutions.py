"""Forms of a 3x3 convolution that give the same results sooner on a CPU."""

from functools import partial
from typing import Any

import torch
from segmentation_models_pytorch.decoders.unet.decoder import UnetDecoderBlock
from torch import Tensor, nn
from torch.nn import functional

from raynpu.kernels.cpu import matmul

_PLAIN = {"kernel_size": (3, 3), "stride": (1, 1), "padding": (1, 1), "dilation": (1, 1), "groups": 1}
_MANY_CHANNELS, _FEW_PIXELS = 512, 128


def tune_convolutions(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Conv2d and _is_plain(module) and module.in_channels >= _MANY_CHANNELS:
            module.forward = partial(_convolve, module)  # type: ignore[method-assign]
        elif type(module) is UnetDecoderBlock and _repeats_pixels(module):
            module.forward = partial(_decode, module)
            convolution: Any = module.get_submodule("conv1.0")
            convolution.forward = partial(_convolve, convolution)


def _is_plain(convolution: nn.Conv2d) -> bool:
    return convolution.padding_mode == "zeros" and all(getattr(convolution, k) == v for k, v in _PLAIN.items())


def _repeats_pixels(block: UnetDecoderBlock) -> bool:
    return block.interpolation_mode == "nearest" and isinstance(block.attention1.attention, nn.Identity)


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
        return _of_map(fine, weight, bias)
    result = _of_doubled_map(coarse, weight[:, : coarse.shape[1]], bias)
    return result if fine is None else result + _of_map(fine, weight[:, coarse.shape[1] :], None)


def _of_map(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """On few pixels, oneDNN spends its time rearranging the weight. A matrix product takes it as it is."""
    channels, height, width = values.shape[1:]
    if not values.is_cpu or channels < _MANY_CHANNELS or height * width > _FEW_PIXELS:
        return functional.conv2d(values, weight, bias, padding=1)
    padded = functional.pad(values.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    patches = torch.cat([padded[:, y : y + height, x : x + width] for y in range(3) for x in range(3)], -1)
    return matmul.linear(patches, weight.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)


def _of_doubled_map(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each stored pixel reaches 4x4 outputs, so it takes 16 products where its four copies would take 36."""
    along_one_axis = weight.new_tensor([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]])
    summed_taps = torch.kron(along_one_axis, along_one_axis) @ weight.flatten(2).permute(1, 2, 0).contiguous()
    return torch.conv_transpose2d(values, summed_taps.unflatten(1, (4, 4)).permute(0, 3, 1, 2), bias, 2, 1)
