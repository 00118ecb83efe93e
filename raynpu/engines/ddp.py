"""torch's DistributedDataParallel: every rank holds the whole model and optimizer."""

import math
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from raynpu.distributed.pieces import Piece
from raynpu.engines.base import Engine, EngineOptions, Forward, Host
from raynpu.optim.optimizers import Optimizer


class DdpEngine(Engine):
    def __init__(self, model: nn.Module, options: EngineOptions) -> None:
        super().__init__(model.to(options.world.accelerator.device), options)
        self.optimizer = Optimizer(options.config.optimizer, model.parameters())
        self._host: Any = Host(model)
        if self.world.size > 1:
            # Newer torch renames `broadcast_buffers`, to a name that older torch lacks.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                self._host = DistributedDataParallel(self._host, broadcast_buffers=False, gradient_as_bucket_view=True)
        # A sum of two is the same in any order.
        self._buckets_settled = self.world.size <= 2

    def accumulate(self, loss_of: Forward, loss_scale: float, last: bool) -> None:
        if not self._buckets_settled:
            self._settle_buckets(loss_of)
        with nullcontext() if last or self.world.size == 1 else self._host.no_sync():
            with self._autocast():
                loss = self._host(loss_of)
            (loss * loss_scale if loss_scale != 1 else loss).backward()

    def step(self, loss_scale: float) -> float:
        gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True).item() / loss_scale
        if math.isfinite(norm):
            clip = self.options.config.train.grad_clip or math.inf
            factor = min(clip / (norm + 1e-6), 1.0) / loss_scale
            if factor != 1:
                torch._foreach_mul_(gradients, factor)
            self.optimizer.torch.step()
        self.optimizer.torch.zero_grad()
        return norm

    def infer(self, function: Forward) -> Any:
        with torch.no_grad(), self._autocast():
            return function(self.model)

    def _parameter_pieces(self) -> Iterator[Piece]:
        for name, parameter in self.model.named_parameters():
            yield Piece(f"model/{name}", self._shapes[name], parameter.detach())
            if parameter.requires_grad:
                for key, state in self.optimizer.state_of(parameter).items():
                    yield Piece(f"optimizer/{key}/{name}", self._shapes[name], state)

    def _settle_buckets(self, loss_of: Forward) -> None:
        """DDP regroups its buckets after one pass, which changes the order of its sums.

        A pass that is thrown away makes the first step after a resume round like any other.
        """
        self._buckets_settled = True
        before = [buffer.clone() for _, buffer in self._buffers()]
        self.accumulate(loss_of, 1.0, last=True)
        self.optimizer.torch.zero_grad()
        for (_, buffer), value in zip(self._buffers(), before, strict=True):
            buffer.copy_(value)
