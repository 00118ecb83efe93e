"""The output projection and cross-entropy, a few rows at a time, so that the full logits never exist.

Each chunk's gradient is taken while its logits are at hand. The backward pass only scales what was kept.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from raynpu.data.text.windows import IGNORED
from raynpu.kernels import plain as kernels
from raynpu.kernels.cpu import tiled_loss

# Logits in a chunk. A CPU wants them in its cache; a device wants few, large kernels.
_CPU_LOGITS, _DEVICE_LOGITS = 1 << 22, 1 << 28
_FEWEST_ROWS = 128

# From logits and valid targets to each row's loss and the gradient of their sum.
RowLoss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def plain_row_loss(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
    columns = targets[:, None]
    picked = log_probabilities.gather(1, columns)
    return -picked[:, 0], log_probabilities.exp_().scatter_(1, columns, picked.expm1()).to(logits.dtype)


def fusable_row_loss(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The same without a scatter, which a compiler turns into one kernel."""
    wide = logits.float()
    normalizer = wide.logsumexp(-1, keepdim=True)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    losses = normalizer[:, 0] - (wide * is_target).sum(-1)
    return losses, ((wide - normalizer).exp() - is_target.float()).to(logits.dtype)


def differentiated(loss_of: Callable[[Tensor, Tensor], Tensor]) -> RowLoss:
    def row_loss(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            losses = loss_of(logits.requires_grad_(), targets)
            return losses.detach(), torch.autograd.grad(losses.sum(), logits)[0]

    return row_loss


class LossHead(nn.Linear):
    """A model's output layer. Given targets, it returns the summed loss, or without gradients what `score` gives.

    The loss runs inside `forward` because that is where ZeRO-3 has the weight gathered.
    """

    # What the model does to its logits, such as scaling or capping them.
    transform: Callable[[Tensor], Tensor] | None = None
    row_loss: RowLoss

    @classmethod
    def adopt(cls, head: Any, transform: Any, cross_entropy: Callable[[Tensor, Tensor], Tensor] | None) -> None:
        head.__class__ = cls
        head.transform = transform
        loss_of = cross_entropy or kernels.cross_entropy
        if transform:
            head.row_loss = differentiated(lambda logits, targets: loss_of(transform(logits.float()), targets))
        else:
            head.row_loss = differentiated(cross_entropy) if cross_entropy else plain_row_loss

    def forward(self, hidden: Tensor, targets: Tensor | None = None) -> Any:
        if targets is None:
            return super().forward(hidden)
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.weight.dtype
        hidden, targets = hidden.flatten(0, -2).to(dtype), targets.flatten()
        with torch.autocast(device, enabled=False):
            if torch.is_grad_enabled():
                return _ChunkedLoss.apply(hidden, self.weight, self.bias, targets, self.row_loss)
            return self._score(hidden, targets)

    def _score(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        losses, hits = torch.zeros_like(targets, dtype=torch.float32), torch.zeros_like(targets, dtype=torch.bool)
        if hidden.device.type == "cpu" and not (counted := targets != IGNORED).all():
            # A sliding window or a benchmark scores few of its rows. A device keeps them all, for fixed shapes.
            losses[counted], hits[counted] = self._score(hidden[counted], targets[counted])
            return losses, hits
        for rows, logits in _chunks(hidden, self.weight.to(hidden.dtype), self.bias):
            losses[rows], hits[rows] = score(
                self.transform(logits.float()) if self.transform else logits, targets[rows]
            )
        return losses, hits


def score(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss, and whether its target is the greedy choice."""
    losses = nn.functional.cross_entropy(logits.float(), targets, ignore_index=IGNORED, reduction="none")
    return losses, logits.argmax(-1) == targets


def _chunks(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    budget = _CPU_LOGITS if hidden.device.type == "cpu" else _DEVICE_LOGITS
    size = max(budget // len(weight) // _FEWEST_ROWS, 1) * _FEWEST_ROWS
    bias = None if bias is None else bias.to(hidden.dtype)
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        yield rows, nn.functional.linear(hidden[rows], weight, bias)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, row_loss: RowLoss) -> Tensor:
        counted = (targets != IGNORED).to(hidden.dtype)[:, None]
        inputs = hidden.detach(), weight.detach().to(hidden.dtype), targets.clamp(min=0), counted
        is_plain = bias is None and row_loss is plain_row_loss and tiled_loss.is_worthwhile(inputs[1])
        losses, hidden_gradient, *others = (
            is_plain and tiled_loss.losses_and_gradients(*inputs)
        ) or _losses_and_gradients(*inputs, None if bias is None else bias.detach(), row_loss)
        ctx.save_for_backward(hidden_gradient.mul_(counted), *others)
        return (losses * counted[:, 0]).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # In fp32, since `upstream` holds the loss scale. Autograd casts each result to its input's type.
        gradients = [kept.float().mul_(upstream) for kept in ctx.saved_tensors]
        return *gradients, *[None] * (5 - len(gradients))


def _losses_and_gradients(
    hidden: Tensor, weight: Tensor, targets: Tensor, counted: Tensor, bias: Tensor | None, row_loss: RowLoss
) -> tuple[Tensor, ...]:
    # Ignored rows are masked on the narrow side of each product, which saves a pass over the logits.
    counted_hidden = hidden * counted
    losses, hidden_gradient = hidden.new_empty(len(hidden), dtype=torch.float32), torch.empty_like(hidden)
    weight_gradient, bias_gradient = torch.zeros_like(weight, dtype=torch.float32), losses.new_zeros(len(weight))
    for rows, logits in _chunks(hidden, weight, bias):
        losses[rows], gradient = row_loss(logits, targets[rows])
        torch.mm(gradient, weight, out=hidden_gradient[rows])
        if gradient.dtype == torch.float32:
            weight_gradient.addmm_(gradient.T, counted_hidden[rows])
        else:
            weight_gradient += gradient.T @ counted_hidden[rows]
        if bias is not None:
            bias_gradient += counted[rows, 0] @ gradient
    return losses, hidden_gradient, weight_gradient, *([] if bias is None else [bias_gradient])
