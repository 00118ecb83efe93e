"""The chunked loss on a CPU in fp32, where moving logits through memory costs as much as the products do.

The vocabulary is cut into tiles that stay in the cache. Logits are shifted by the target's logit, which is known
beforehand, so no pass looks for a maximum. The softmax's division is applied to tensors of the hidden size, not to the
logits.
"""

import math

import torch
from torch import Tensor

from raynpu.kernels import chunked_loss
from raynpu.kernels.cpu.matmul import add_product, product

_ROWS = 512
_COLUMNS = 512
_MIN_TILES = 8
# A row's sum of exponentials is exp(loss). Beyond this the chunked loss takes over, which cannot overflow.
_LARGEST_SUM = 1e30


def linear_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    if bias is None and hidden.dtype == torch.float32 and len(weight) >= _MIN_TILES * _COLUMNS:
        return chunked_loss.SummedLoss.apply(hidden, weight, None, targets, _losses_and_gradients)
    return chunked_loss.linear_cross_entropy(hidden, weight, bias, targets)


def _losses_and_gradients(
    hidden: Tensor, weight: Tensor, targets: Tensor, counted: Tensor, weight_trains: bool
) -> chunked_loss.LossResults:
    if not weight_trains:
        return chunked_loss.losses_and_gradients(hidden, weight, targets, counted, weight_trains)
    picked = weight[targets]
    tiles = weight.split(_COLUMNS)
    weight_gradient = torch.zeros_like(weight)
    # A tile of logits has a token in each column, so that the shift is the product's bias.
    transposed_tiles = [tile.T.contiguous() for tile in tiles]
    sums = []
    mixed = []
    for rows, own, mask in zip(*(whole.split(_ROWS) for whole in (hidden, picked, counted)), strict=True):
        # A power of 2 takes half the time of a power of e.
        bits = rows * math.log2(math.e)
        shift = -(bits * own).sum(1)
        bits = bits.T.contiguous()
        total = torch.zeros_like(shift)
        mix = torch.zeros_like(bits)
        exponentials = []
        for tile, transposed in zip(tiles, transposed_tiles, strict=True):
            exponentials.append(product(tile, bits, shift).exp2_())
            total += exponentials[-1].sum(0)
            add_product(mix, transposed, exponentials[-1])
        if not total.max() < _LARGEST_SUM:
            return chunked_loss.losses_and_gradients(hidden, weight, targets, counted)
        scaled = rows * (mask / total[:, None])
        for gradient, part in zip(weight_gradient.split(_COLUMNS), exponentials, strict=True):
            add_product(gradient, part, scaled)
        sums.append(total)
        mixed.append((mix / total).T)
    weight_gradient.index_add_(0, targets, hidden * counted, alpha=-1)
    return torch.cat(sums).log(), torch.cat(mixed).sub_(picked), weight_gradient
