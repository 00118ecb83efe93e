"""Shards the embedding and the output layer by vocabulary over a tensor-parallel group, as Megatron does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn import functional
from transformers import PreTrainedModel

from raynpu.distributed.differentiable import all_reduce, gather_tokens
from raynpu.kernels import chunked_loss
from raynpu.kernels.plain import IGNORED
from raynpu.models.causal_lm.fused.loss_head import LossHead, score_rows
from raynpu.models.causal_lm.parallel.styles import sum_gradients


def divide(model: PreTrainedModel, mesh: DeviceMesh) -> None:
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    is_tied = embedding.weight is head.weight
    embedding.weight = _own_rows(embedding.weight, mesh)
    head.weight = embedding.weight if is_tied else _own_rows(head.weight, mesh)
    head.__class__ = VocabularyParallelHead
    head.group = mesh.get_group()
    if embedding.padding_idx is not None:
        rows = embedding.num_embeddings // mesh.size()
        owner, row = divmod(embedding.padding_idx, rows)
        embedding.padding_idx = row if owner == mesh.get_local_rank() else None
    embedding.forward = partial(_embed, embedding, embedding.forward, mesh.get_group())
    # FSDP then shards the last norm together with that weight, and so not over this group.
    if is_tied:
        sum_gradients(model.base_model.norm, mesh.get_group())


def _own_rows(weight: Tensor, mesh: DeviceMesh) -> nn.Parameter:
    return nn.Parameter(distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None), weight.requires_grad)


def _embed(embedding: Any, forward: Callable[[Tensor], Tensor], group: ProcessGroup, tokens: Tensor) -> Tensor:
    """Looks up the tokens in this rank's shard, and all-reduces the result."""
    # An attribute shadows the parameter during the call, so that a family's own scaling still applies.
    vars(embedding)["weight"] = own = embedding.weight.to_local()
    try:
        rows, is_own = _rows_in_shard(tokens, len(own), group)
        return all_reduce(forward(rows) * is_own[..., None], group)
    finally:
        del vars(embedding)["weight"]


def _rows_in_shard(tokens: Tensor, size: int, group: ProcessGroup) -> tuple[Tensor, Tensor]:
    """Returns each token's row in this rank's shard, and whether it is in the shard. Others get an arbitrary row."""
    places = tokens - group.rank() * size
    return places.clamp(0, size - 1), (places >= 0) & (places < size)


class VocabularyParallelHead(LossHead):
    """A `LossHead` with a sharded vocabulary. Every rank of the group passes the same rows and gets the same result."""

    weight: Any
    group: ProcessGroup

    def _logits(self, hidden: Tensor) -> Tensor:
        own = functional.linear(hidden, self.weight.to_local())
        return gather_tokens(own.flatten(0, -2), self.group).view(*hidden.shape[:-1], -1)

    def _summed(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return self._weighted(hidden, targets, 1.0, 0.0)[0]

    def _with_z_loss(self, hidden: Tensor, targets: Tensor, z_loss: float, scaled_alike: bool) -> tuple[Tensor, Tensor]:
        if not scaled_alike:
            return self._summed(hidden, targets), self._weighted(hidden, targets, 0.0, z_loss)[0]
        both, normalizers = self._weighted(hidden, targets, 1.0, z_loss)
        penalty = z_loss * (normalizers.square() * (targets != IGNORED)).sum()
        return both - penalty, penalty

    def _per_token(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        scores = []
        for rows, own in chunked_loss.logit_chunks(hidden, self.weight.to_local().to(hidden.dtype), None):
            logits = gather_tokens(own, self.group)
            scores.append(score_rows(self.transform(logits.float()) if self.transform else logits, targets[rows]))
        losses, hits = zip(*scores, strict=True)
        return torch.cat(losses), torch.cat(hits)

    def _weighted(self, hidden: Tensor, targets: Tensor, cross_entropy: float, z_loss: float) -> tuple[Tensor, Tensor]:
        """Returns the weighted sum of the cross-entropy and the z-loss, and each row's logsumexp."""
        normalizers: list[Tensor] = []
        row_loss = partial(self._row_loss, cross_entropy, z_loss, normalizers)
        own = chunked_loss.linear_cross_entropy(hidden, self.weight.to_local(), None, targets, row_loss)
        return all_reduce(own, self.group), torch.cat(normalizers)

    def _row_loss(
        self, cross_entropy: float, z_loss: float, normalizers: list[Tensor], logits: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns this rank's equal share of each row's loss, and the whole loss's gradient at this rank's logits."""
        with torch.enable_grad():
            transformed = self.transform(logits.requires_grad_().float()) if self.transform else logits.float()
        scores = transformed.detach()
        columns, is_own = _rows_in_shard(targets, scores.shape[1], self.group)
        own = torch.stack([scores.logsumexp(1), scores.gather(1, columns[:, None])[:, 0] * is_own])
        every = own.new_empty(self.group.size() * 2, len(scores))
        dist.all_gather_into_tensor(every, own, group=self.group)
        normalizer = every[0::2].logsumexp(0)
        picked = every[1::2].sum(0)
        normalizers.append(normalizer)
        losses = cross_entropy * (normalizer - picked) + z_loss * normalizer.square()
        gradient = (scores - normalizer[:, None]).exp_().mul_((cross_entropy + 2 * z_loss * normalizer)[:, None])
        gradient.scatter_add_(1, columns[:, None], -cross_entropy * is_own[:, None].float())
        if self.transform:
            (gradient,) = torch.autograd.grad(transformed, logits, gradient)
        return losses / self.group.size(), gradient.to(logits.dtype)
