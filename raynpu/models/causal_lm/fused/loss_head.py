"""Computes the loss from tokens. Where the model allows it, the output layer does so without holding all logits."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from raynpu.distributed.differentiable import gather_tokens
from raynpu.kernels import chunked_loss, plain
from raynpu.kernels.interface import Kernels
from raynpu.kernels.z_loss import LogitTransform, cross_entropy_and_z_loss, summed_z_loss
from raynpu.models.causal_lm.token_split import TokenSplit
from raynpu.models.changes import has_hooks


def logits_of(model: nn.Module, tokens: Tensor) -> Tensor:
    """Returns the model's logits.

    A module that is not from transformers takes the tokens, and returns logits or an object with `.logits`.
    """
    output = model(input_ids=tokens, use_cache=False) if isinstance(model, PreTrainedModel) else model(tokens)
    return output if isinstance(output, Tensor) else output.logits


def loss_terms(
    model: PreTrainedModel,
    tokens: Tensor,
    targets: Tensor,
    z_loss: float,
    scaled_alike: bool = False,
    rows: Tensor | None = None,
) -> dict[str, Tensor]:
    """Returns the loss terms summed over the targets: `tokens`, and `z_loss` if its weight is not 0.

    `scaled_alike` promises that both will be multiplied by the same number, which saves the z-loss a separate pass.
    `rows` are indices into the flattened batch that include every target. The output layer skips the other rows.
    """
    if (head := loss_head_of(model)) is None:
        return _terms_of_logits(logits_of(model, tokens).flatten(0, 1).float(), targets.flatten(), z_loss)
    if not z_loss and rows is None and not torch.is_grad_enabled():
        return {"tokens": losses_and_hits(model, tokens, targets)[0].sum()}
    hidden, split = _own_hidden_states(model, tokens)
    if split and head.group and split.tensor:
        # The group divides the vocabulary here, and so not the tokens.
        hidden = gather_tokens(hidden, split.tensor)
        targets = split.in_attention(targets, plain.IGNORED)
        split = replace(split, tensor=None)
    elif split:
        targets = split.own(targets, plain.IGNORED)
    elif rows is not None:
        hidden = hidden.flatten(0, 1).index_select(0, rows)
        targets = targets.flatten().index_select(0, rows)
    sums = head(hidden, targets, z_loss=z_loss, scaled_alike=scaled_alike) if z_loss else [head(hidden, targets)]
    return dict(zip(("tokens", "z_loss"), split.total(torch.stack(sums)) if split else sums, strict=False))


def _terms_of_logits(logits: Tensor, targets: Tensor, z_loss: float) -> dict[str, Tensor]:
    terms = {"tokens": _row_losses(logits, targets).sum()}
    if z_loss:
        terms["z_loss"] = z_loss * (logits.logsumexp(-1).square() * (targets != plain.IGNORED)).sum()
    return terms


def _own_hidden_states(model: PreTrainedModel, tokens: Tensor) -> tuple[Tensor, TokenSplit | None]:
    """Returns the last hidden states and their split. With a split, they are those of this rank's tokens only."""
    loop = vars(model.base_model).get("layer_loop")
    with loop.without_gathering() if loop else nullcontext(False) as is_divided:
        hidden = model.base_model(input_ids=tokens, use_cache=False)[0]
    return hidden, loop.split if loop and is_divided else None


def losses_and_hits(model: PreTrainedModel, tokens: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each token's loss, and whether its target is the greedy choice."""
    if head := loss_head_of(model):
        return head(model.base_model(input_ids=tokens, use_cache=False)[0], targets, per_token=True)
    return score_rows(logits_of(model, tokens).flatten(0, 1), targets.flatten())


def token_losses(model: nn.Module, tokens: Tensor, targets: Tensor, rows: Tensor | None = None) -> Tensor:
    """Returns each token's loss with its gradient, in the shape of `targets`. An ignored target has the loss 0.

    `rows` are indices into the flattened batch that include every target. The output layer skips the other rows.
    """
    if (head := loss_head_of(model)) is None:
        return _row_losses(logits_of(model, tokens).flatten(0, 1), targets.flatten()).view(targets.shape)
    assert isinstance(model, PreTrainedModel) and head.group is None
    hidden = model.base_model(input_ids=tokens, use_cache=False)[0].flatten(0, 1)
    if rows is None:
        return head(hidden, targets, per_token=True)[0].view(targets.shape)
    losses, _ = head(hidden.index_select(0, rows), targets.flatten().index_select(0, rows), per_token=True)
    return losses.new_zeros(targets.numel()).index_copy(0, rows, losses).view(targets.shape)


def loss_head_of(model: nn.Module) -> "LossHead | None":
    """Returns the model's `LossHead`, or None if the loss must be computed from the logits."""
    head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None
    # A callback may add a hook at any time, and that expects the model to be called and the head to give logits.
    if not isinstance(head, LossHead) or has_hooks(head) or has_hooks(model):
        return None
    loop = vars(model.base_model).get("layer_loop")
    return None if loop and "head" in loop.hooks.agreed else head


class LossHead(nn.Linear):
    """An output layer that, given targets, returns their summed loss, or with `per_token` each loss and hit.

    With a `z_loss` it returns that term too. The loss runs inside `forward` because that is where ZeRO-3 has the weight
    gathered.
    """

    # What the model does to its logits, such as scaling or capping them.
    transform: LogitTransform | None
    row_loss: chunked_loss.RowLoss
    kernels: Kernels
    # The ranks that divide the vocabulary, if any do.
    group: ProcessGroup | None = None

    @classmethod
    def convert(cls, head: Any, transform: LogitTransform | None, kernels: Kernels) -> None:
        """Turns an `nn.Linear` into a `LossHead` in place."""
        head.__class__ = cls
        head.transform = transform
        head.kernels = kernels
        loss_of = kernels.cross_entropy or plain.cross_entropy
        if transform:
            head.row_loss = chunked_loss.row_loss_by_autograd(
                lambda logits, targets: loss_of(transform(logits.float()), targets)
            )
        elif kernels.cross_entropy:
            head.row_loss = chunked_loss.row_loss_by_autograd(kernels.cross_entropy)
        else:
            head.row_loss = chunked_loss.plain_row_loss

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor | None = None,
        per_token: bool = False,
        z_loss: float = 0.0,
        scaled_alike: bool = False,
    ) -> Any:
        if targets is None:
            return self._logits(hidden)
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.weight.dtype
        hidden = hidden.flatten(0, -2).to(dtype)
        targets = targets.flatten()
        with torch.autocast(device, enabled=False):
            if per_token and torch.is_grad_enabled() and self.group is None:
                with torch.no_grad():
                    losses, hits = self._per_token(hidden, targets)
                return chunked_loss.RowLosses.apply(
                    hidden, self.weight, self.bias, targets, losses, self.row_loss
                ), hits
            if per_token:
                return self._per_token(hidden, targets)
            if not z_loss:
                return self._summed(hidden, targets)
            return self._with_z_loss(hidden, targets, z_loss, scaled_alike)

    def _logits(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden)

    def _with_z_loss(self, hidden: Tensor, targets: Tensor, z_loss: float, scaled_alike: bool) -> tuple[Tensor, Tensor]:
        inputs = hidden, self.weight, self.bias, targets
        if scaled_alike:
            return cross_entropy_and_z_loss(inputs, self.row_loss, self.transform, z_loss)
        return self._summed(hidden, targets), z_loss * summed_z_loss(inputs, self.row_loss, self.transform)

    def _summed(self, hidden: Tensor, targets: Tensor) -> Tensor:
        if self.kernels.linear_cross_entropy and self.row_loss is chunked_loss.plain_row_loss:
            return self.kernels.linear_cross_entropy(hidden, self.weight, self.bias, targets)
        return chunked_loss.linear_cross_entropy(hidden, self.weight, self.bias, targets, self.row_loss)

    def _per_token(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        losses = torch.zeros_like(targets, dtype=torch.float32)
        hits = torch.zeros_like(targets, dtype=torch.bool)
        if hidden.device.type == "cpu" and not (counted := targets != plain.IGNORED).all():
            # A sliding window or a benchmark scores few of its rows. A device keeps them all, for fixed shapes.
            losses[counted], hits[counted] = self._per_token(hidden[counted], targets[counted])
            return losses, hits
        for rows, logits in chunked_loss.logit_chunks(hidden, self.weight.to(hidden.dtype), self.bias):
            transformed = self.transform(logits.float()) if self.transform else logits
            losses[rows], hits[rows] = score_rows(transformed, targets[rows])
        return losses, hits


def score_rows(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each row's cross-entropy, and whether its target has the largest logit."""
    return _row_losses(logits, targets), logits.argmax(-1) == targets


def _row_losses(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.float(), targets, ignore_index=plain.IGNORED, reduction="none")
