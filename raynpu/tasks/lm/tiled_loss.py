"""The chunked loss on a CPU in fp32, where moving logits through memory costs as much as the products do.

The vocabulary is cut into tiles that stay in the cache. Logits are shifted by the target's own, which is known
beforehand, so no pass looks for a maximum. The division by their sum is done on the narrow side of each product.
"""

import math

import torch
from torch import Tensor

_ROWS, _COLUMNS = 256, 512
# The sum is e to the loss. Beyond this the caller takes the usual way, which cannot overflow.
_LARGEST_SUM = 1e30


def is_worthwhile(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and len(weight) >= 8 * _COLUMNS


def losses_and_gradients(hidden: Tensor, weight: Tensor, targets: Tensor, counted: Tensor) -> tuple[Tensor, ...] | None:
    """Each row's loss and hidden gradient, and the counted rows' weight gradient. None if a loss is too large."""
    picked = weight[targets]
    # A power of 2 takes half the time of a power of e.
    in_bits = hidden * math.log2(math.e)
    shifts = (in_bits * picked).sum(1, keepdim=True)
    sums, mixed, weight_gradient = torch.zeros_like(shifts), torch.zeros_like(hidden), torch.zeros_like(weight)
    tiles, most_rows = weight.split(_COLUMNS), min(_ROWS, len(hidden))
    odds, scratch = [hidden.new_empty(most_rows, len(tile)) for tile in tiles], hidden.new_empty(most_rows * _COLUMNS)
    blocks = (whole.split(_ROWS) for whole in (hidden, in_bits, shifts, sums, mixed, counted))
    for rows, bits, shift, total, mix, mask in zip(*blocks, strict=True):
        odds = [part[: len(rows)] for part in odds]
        for tile, part in zip(tiles, odds, strict=True):
            logits = torch.mm(bits, tile.T, out=scratch[: part.numel()].view_as(part))
            total += torch.exp2(logits.sub_(shift), out=part).sum(1, keepdim=True)
            mix.addmm_(part, tile)
        if not total.max() < _LARGEST_SUM:
            return None
        scaled = rows * (mask / total)
        for gradient, part in zip(weight_gradient.split(_COLUMNS), odds, strict=True):
            gradient.addmm_(part.T, scaled)
    weight_gradient.index_add_(0, targets, hidden * counted, alpha=-1)
    return sums.log()[:, 0], mixed.div_(sums).sub_(picked), weight_gradient
