"""Splits one call's tokens among ranks, for context parallelism and for sequence parallelism.

The tokens are padded to a multiple of both degrees. Rank (c, t) has part `c * tensor degree + t` of each row.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional

from raynpu.distributed.differentiable import all_reduce, all_to_all, gather_tokens

# The keyword that brings the split to each layer and its attention, also when that layer is recomputed.
SPLIT = "raynpu_split"


@dataclass(frozen=True)
class TokenSplit:
    """The split of one call's tokens, with the collectives that convert between parts and whole rows."""

    # The length of a whole row, without padding.
    length: int
    # Each is None where its ranks do not divide the tokens.
    context: ProcessGroup | None
    tensor: ProcessGroup | None

    @property
    def own_length(self) -> int:
        return -(-self.length // self._ranks)

    @property
    def _ranks(self) -> int:
        return math.prod(group.size() for group in filter(None, (self.tensor, self.context)))

    def own(self, values: Tensor, padding: float = 0) -> Tensor:
        """Returns this rank's part of a [rows, tokens, ...] tensor."""
        # A copy, so that the whole is not kept for the backward pass.
        return _part(_part(self._padded(values, padding), self.context), self.tensor).clone()

    def in_attention(self, values: Tensor, padding: float = 0) -> Tensor:
        """Returns the part that attention projects, once the tensor-parallel group has gathered its tokens."""
        return _part(self._padded(values, padding), self.context)

    def whole(self, own: Tensor) -> Tensor:
        """Gathers the ranks' parts into whole rows, without the padding."""
        for group in filter(None, (self.tensor, self.context)):
            own = gather_tokens(own, group)
        return own[:, : self.length]

    def total(self, own: Tensor) -> Tensor:
        """Sums a tensor over the ranks that split the tokens."""
        for group in filter(None, (self.tensor, self.context)):
            own = all_reduce(own, group)
        return own

    def by_heads(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Turns [rows, heads, own tokens, width] into [rows, own heads, tokens, width], as DeepSpeed-Ulysses does."""
        if self.context is None:
            return [each[:, :, : self.length] for each in (query, key, value)]
        ranks = self.context.size()
        # Every rank needs the key-value heads of its queries, so with too few heads neighbours get the same ones.
        if (copies := ranks // math.gcd(ranks, key.shape[1])) > 1:
            key = key.repeat_interleave(copies, 1)
            value = value.repeat_interleave(copies, 1)
        # Each is [ranks, own tokens, rows, own heads * width], so that one exchange carries all three.
        parts = [
            each.to(value.dtype).unflatten(1, (ranks, -1)).permute(1, 3, 0, 2, 4).flatten(3)
            for each in (query, key, value)
        ]
        arrived = all_to_all(torch.cat(parts, 3), self.context).flatten(0, 1)[: self.length]
        return [
            part.unflatten(2, (-1, like.shape[3])).permute(1, 2, 0, 3)
            for part, like in zip(arrived.split([part.shape[3] for part in parts], 2), (query, key, value), strict=True)
        ]

    def by_tokens(self, attended: Tensor) -> Tensor:
        """Turns [rows, tokens, own heads, width] into [rows, own tokens, heads, width]."""
        attended = self._padded(attended, 0)
        if self.context is None:
            return attended
        arrived = all_to_all(attended.unflatten(1, (self.context.size(), -1)).transpose(0, 1), self.context)
        return arrived.permute(1, 2, 0, 3, 4).flatten(2, 3)

    def _padded(self, values: Tensor, padding: float) -> Tensor:
        missing = -self.length % self._ranks
        return functional.pad(values, (0, 0) * (values.ndim - 2) + (0, missing), value=padding) if missing else values


def _part(values: Tensor, group: ProcessGroup | None) -> Tensor:
    return values if group is None else values.chunk(group.size(), 1)[group.rank()]
