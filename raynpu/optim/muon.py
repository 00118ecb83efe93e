"""The Muon optimizer, whose update is the orthogonal matrix nearest to the momentum (Jordan et al., 2024)."""

import math
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from raynpu.config.optimization import MuonConfig
from raynpu.distributed.torch_private import foreach_add_, foreach_lerp_, foreach_mul_
from raynpu.optim.base import gradient_of

# The published quintic. It takes every singular value to about 1 in five rounds.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# AdamW's usual update has this root mean square, so the two can share a rate (Liu et al., 2025).
_ADAMW_RMS = 0.2


class Muon(torch.optim.Optimizer):
    """Muon for DDP, where every rank has the same gradients.

    The ranks of `group` each orthogonalize some of the matrices, and all-gather the updates.
    """

    def __init__(
        self, groups: ParamsT, config: MuonConfig, dtype: torch.dtype, group: dist.ProcessGroup | None
    ) -> None:
        super().__init__(groups, {"lr": config.lr})
        self._config = config
        self._dtype = dtype
        self._group = group

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape: defaultdict[tuple[int, ...], list[Tensor]] = defaultdict(list)
            for matrix in group["params"]:
                by_shape[tuple(_wide(matrix).shape)].append(matrix)
            foreach_mul_(group["params"], 1 - group["lr"] * group["weight_decay"])
            # Each exchange goes on while the next shape is computed.
            started = [self._start_updates(matrices) for matrices in by_shape.values()]
            for (shape, matrices), (every, exchange) in zip(by_shape.items(), started, strict=True):
                if exchange:
                    exchange.wait()
                updates = [(u.T if _is_tall(m) else u).reshape(m.shape) for m, u in zip(matrices, every, strict=False)]
                foreach_add_(matrices, updates, alpha=-step_size(group["lr"], shape))

    def _start_updates(self, matrices: list[Tensor]) -> tuple[Tensor, dist.Work | None]:
        """Orthogonalizes this rank's share of same-shaped matrices, and starts the all-gather of all their updates."""
        gradients = [gradient_of(m) for m in matrices]
        momenta = [self.state[m]["momentum_buffer"] for m in matrices]
        foreach_lerp_(momenta, gradients, 1 - self._config.momentum)
        rank, ranks = (self._group.rank(), self._group.size()) if self._group else (0, 1)
        share = -(-len(matrices) // ranks)
        own = matrices[0].new_zeros((share, *_wide(matrices[0]).shape), dtype=self._dtype)
        for slot, index in enumerate(range(rank * share, min((rank + 1) * share, len(matrices)))):
            # Nesterov's look-ahead.
            own[slot] = _wide(gradients[index].lerp(momenta[index], self._config.momentum))
        own = orthogonalized(own, self._config.rounds)
        if ranks == 1:
            return own, None
        every = own.new_empty(ranks * share, *own.shape[1:])
        return every, dist.all_gather_into_tensor(every, own, group=self._group, async_op=True)


def orthogonalized(batch: Tensor, rounds: int) -> Tensor:
    """Orthogonalizes a batch of matrices by Newton-Schulz iteration. They must be no taller than wide."""
    linear, cubic, quintic = _COEFFICIENTS
    batch = batch / batch.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(rounds):
        gram = batch @ batch.mT
        batch = torch.baddbmm(batch, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), batch, beta=linear)
    return batch


def orthogonalized_each(matrices: dict[str, Tensor], rounds: int) -> dict[str, Tensor]:
    """Orthogonalizes each matrix, in one batch for each shape."""
    by_shape: defaultdict[tuple[int, ...], list[str]] = defaultdict(list)
    for name, matrix in matrices.items():
        by_shape[tuple(_wide(matrix).shape)].append(name)
    results: dict[str, Tensor] = {}
    for names in by_shape.values():
        batch = orthogonalized(torch.stack([_wide(matrices[name]) for name in names]), rounds)
        results |= {name: u.T if _is_tall(matrices[name]) else u for name, u in zip(names, batch, strict=True)}
    return results


def step_size(rate: float, shape: tuple[int, ...]) -> float:
    """Returns the factor for the orthogonal update of a full matrix of this shape."""
    return rate * _ADAMW_RMS * float(max(shape[0], math.prod(shape[1:])) ** 0.5)


def _is_tall(matrix: Tensor) -> bool:
    return len(matrix) ** 2 > matrix.numel()


def _wide(matrix: Tensor) -> Tensor:
    """Returns the matrix, transposed if it is taller than wide. A convolution's kernel has a row for each output."""
    return matrix.flatten(1).T if _is_tall(matrix) else matrix.flatten(1)
