"""Computes the z-loss, which is the squared logsumexp of each row's logits, inside the chunked loss.

The logsumexp is the cross-entropy plus the target's logit, so any cross-entropy kernel yields it and its gradient.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from raynpu.kernels.chunked_loss import RowLoss, linear_cross_entropy
from raynpu.kernels.plain import IGNORED

# An elementwise function of the logits, such as a cap, that the row loss applies first.
LogitTransform = Callable[[Tensor], Tensor]
# The hidden states, the output layer's weight and bias, and the targets.
HeadInputs = tuple[Tensor, Tensor, Tensor | None, Tensor]


def summed_z_loss(inputs: HeadInputs, row_loss: RowLoss, transform: LogitTransform | None) -> Tensor:
    """Returns the unweighted z-loss, summed over the rows, from a separate pass over the logits."""

    def squared(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        _, logsumexp, gradient = _terms(logits, targets, row_loss, transform, 0.0, 1.0)
        return logsumexp.square(), gradient

    return linear_cross_entropy(*inputs, squared)


def cross_entropy_and_z_loss(
    inputs: HeadInputs, row_loss: RowLoss, transform: LogitTransform | None, weight: float
) -> tuple[Tensor, Tensor]:
    """Returns the summed cross-entropy and the weighted, summed z-loss from one pass over the logits.

    The first result carries the gradient of both, so the caller must scale them alike.
    """
    logsumexps = []

    def both(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        losses, logsumexp, gradient = _terms(logits, targets, row_loss, transform, 1.0, weight)
        logsumexps.append(logsumexp)
        return losses, gradient

    cross_entropy = linear_cross_entropy(*inputs, both)
    return cross_entropy, weight * (torch.cat(logsumexps).square() * (inputs[-1] != IGNORED)).sum()


def _terms(
    logits: Tensor,
    targets: Tensor,
    row_loss: RowLoss,
    transform: LogitTransform | None,
    cross_entropy_weight: float,
    z_weight: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each row's cross-entropy and logsumexp, and the gradient of the weighted sum of the two losses."""
    # In half precision, the z-loss's small share would be rounded out of the gradient.
    wide = logits.float()
    columns = targets[:, None]
    picked = wide.gather(1, columns)
    slope = torch.ones_like(picked)
    if transform:
        with torch.enable_grad():
            transformed = transform(picked.requires_grad_())
            picked, slope = transformed.detach(), torch.autograd.grad(transformed, picked, slope)[0]
    losses, gradient = row_loss(wide, targets)
    logsumexp = losses[:, None] + picked
    factor = 2 * z_weight * logsumexp
    gradient.mul_(cross_entropy_weight + factor)
    gradient.scatter_(1, columns, gradient.gather(1, columns) + factor * slope)
    return losses, logsumexp[:, 0], gradient.to(logits.dtype)
