"""One optimizer step over a global batch, with the same result however that batch is cut."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from raynpu.data.loader import MicroBatch
from raynpu.data.order import derive_seed
from raynpu.distributed import batch_norm
from raynpu.distributed.world import PendingSum
from raynpu.engines.base import Engine
from raynpu.tasks.base import Task
from raynpu.tasks.contract import check_loss
from raynpu.training.channel import DriverChannel


@dataclass(frozen=True)
class StepResult:
    # Both are None for a step that the spike guard skips.
    loss: float | None
    grad_norm: float | None
    # Each is true if any rank raised it.
    flags: list[bool]
    data_wait_s: float
    # Loading and forward passes: this rank's own work, without its waiting for the others.
    busy_s: float


@dataclass(frozen=True)
class _Batch:
    micro_batches: list[MicroBatch]
    terms: list[str]
    counts: PendingSum


class Stepper:
    def __init__(self, task: Task, engine: Engine, channel: DriverChannel, batches: Iterator[list[MicroBatch]]) -> None:
        self._task, self._engine, self._channel, self._batches = task, engine, channel, batches
        self._world, self._accelerator = engine.world, engine.world.accelerator
        # A tensor-parallel group's samples count once.
        self._is_counted = self._world.tensor_rank == 0
        self._upcoming = self._load()

    def run(self, step: int, loss_scale: float, flags: Callable[[], list[bool]], skip: bool, slow: bool) -> StepResult:
        batch = self._upcoming
        assert batch is not None
        self._channel.mark("loading data", slow, step=step)
        started = time.perf_counter()
        # The next step's targets are counted over the ranks while this step computes.
        self._upcoming = self._load()
        data_wait_s = time.perf_counter() - started
        counts = [max(count, 1) for count in batch.counts.result()]
        local_loss, forward_spans = torch.zeros(1, device=self._accelerator.device), []
        for micro_batch in [] if skip else batch.micro_batches:
            self._channel.mark("forward and backward", slow)
            weights = {term: bool(micro_batch.samples) / count for term, count in zip(batch.terms, counts, strict=True)}
            loss, span = self._accumulate(
                micro_batch, step, weights, loss_scale, micro_batch is batch.micro_batches[-1]
            )
            local_loss += loss
            forward_spans.append(span)
        self._channel.mark("update", slow)
        raised = self._accelerator.to_device(torch.tensor(flags(), dtype=torch.float32))
        totals = self._world.start_sum(torch.cat([local_loss * self._is_counted, raised]))
        totals.fetch()
        if self._upcoming:
            self._upcoming.counts.fetch()
        grad_norm = None if skip else self._engine.step(loss_scale)
        total_loss, *total_flags = totals.result()
        busy_s = data_wait_s + sum(start.elapsed_time(end) for start, end in forward_spans) / 1000
        return StepResult(None if skip else total_loss, grad_norm, list(map(bool, total_flags)), data_wait_s, busy_s)

    def _load(self) -> _Batch | None:
        micro_batches = next(self._batches, None)
        if micro_batches is None:
            return None
        counted = [self._task.count_targets(micro_batch.data) for micro_batch in micro_batches]
        terms = sorted(counted[0])
        real = [counts for counts, micro_batch in zip(counted, micro_batches, strict=True) if micro_batch.samples]
        local = torch.tensor([sum(int(counts[term]) for counts in real) for term in terms], dtype=torch.int64)
        return _Batch(micro_batches, terms, self._world.start_sum(local * self._is_counted))

    def _accumulate(
        self, micro_batch: MicroBatch, step: int, weights: dict[str, float], loss_scale: float, last: bool
    ) -> tuple[Tensor, Any]:
        data = tree_map_only(Tensor, self._accelerator.to_device, micro_batch.data)
        batch_norm.samples_count = bool(micro_batch.samples)
        seen: list[tuple[Tensor, Any]] = []

        def loss_of(model: nn.Module) -> Tensor:
            self._accelerator.seed(derive_seed("step", self._task.config.run.seed, step, micro_batch.first_slot))
            start = self._accelerator.mark()
            sums = self._task.loss(model, data)
            check_loss(self._task, sums, list(weights))
            loss = torch.stack([sums[term].float() * weight for term, weight in weights.items()]).sum()
            seen.append((loss.detach(), (start, self._accelerator.mark())))
            # The engine averages over ranks, where the sum is wanted.
            return loss * self._world.dp_size

        self._engine.accumulate(loss_of, loss_scale, last)
        return seen[-1]
