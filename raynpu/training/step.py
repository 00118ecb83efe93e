"""One optimizer step over a global batch, with the same result however that batch is cut."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from raynpu.config.optimization import CustomOptimizerConfig
from raynpu.data.loader import MicroBatch
from raynpu.data.order import derive_seed
from raynpu.data.seeding import seed_globals
from raynpu.distributed import batch_norm
from raynpu.distributed.world import PendingSum
from raynpu.engines.base import Engine
from raynpu.tasks.base import Task
from raynpu.tasks.contract import check_loss
from raynpu.training.branches import BranchWatch, check_signatures
from raynpu.training.channel import DriverChannel


@dataclass(frozen=True)
class StepResult:
    # Both are None for a step that the spike guard skips.
    loss: float | None
    grad_norm: float | None
    # Each term's share of the loss.
    loss_terms: dict[str, float]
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


@dataclass
class _Passes:
    """What a step's forward passes on this rank leave behind."""

    # The loss, followed by its terms.
    losses: Tensor
    # The device's marks before and after each.
    spans: list[tuple[Any, Any]] = field(default_factory=list)


class Stepper:
    def __init__(self, task: Task, engine: Engine, channel: DriverChannel, batches: Iterator[list[MicroBatch]]) -> None:
        self._task, self._engine, self._channel, self._batches = task, engine, channel, batches
        self._world, self._accelerator = engine.world, engine.world.accelerator
        # A tensor-parallel group's samples count once.
        self._is_counted = self._world.tensor_rank == 0
        self._norms = [module for module in engine.model.modules() if isinstance(module, nn.BatchNorm2d)]
        self._has_custom_optimizer = isinstance(task.config.optimizer, CustomOptimizerConfig)
        options = task.config.engine
        is_sharded = not options.is_ddp and self._world.size > 1
        self._branches = BranchWatch(engine.model, options.stage >= 2) if is_sharded else None
        self._upcoming = self._load()

    def run(self, step: int, loss_scale: float, flags: Callable[[], list[bool]], skip: bool, slow: bool) -> StepResult:
        batch = self._upcoming
        assert batch is not None
        self._channel.mark("forward and backward", slow, step=step)
        counts = dict(zip(batch.terms, batch.counts.result(), strict=True))
        passes = _Passes(torch.zeros(1 + len(counts), device=self._accelerator.device))
        if not skip:
            loss_of = partial(self._loss, step, counts, slow, passes)
            self._engine.forward_backward(batch.micro_batches, loss_of, loss_scale)
        # A device is still computing, so the next batch is loaded and counted meanwhile.
        self._channel.mark("loading data", slow)
        started = time.perf_counter()
        self._upcoming = self._load()
        data_wait_s = time.perf_counter() - started
        self._channel.mark("update", slow)
        signature = self._branches.take_signature() if self._branches else 0
        raised = self._accelerator.to_device(torch.tensor([*flags(), signature], dtype=torch.float32))
        totals = self._world.start_sum(torch.cat([passes.losses * self._is_counted, raised]))
        totals.fetch()
        if self._upcoming:
            self._upcoming.counts.fetch()
        if self._has_custom_optimizer:
            # Ranks that hold the same weights must add the same noise to them.
            self._seed(derive_seed("update", self._task.config.run.seed, step))
        grad_norm = None if skip else self._engine.step(loss_scale)
        loss, *others, signatures = totals.result()
        check_signatures(signature, signatures, self._world.size, step, self._task.config.engine.label)
        return StepResult(
            loss=None if skip else loss,
            grad_norm=grad_norm,
            loss_terms={} if skip else dict(zip(counts, others, strict=False)),
            flags=[bool(flag) for flag in others[len(counts) :]],
            data_wait_s=data_wait_s,
            busy_s=data_wait_s + sum(start.elapsed_time(end) for start, end in passes.spans) / 1000,
        )

    def _load(self) -> _Batch | None:
        micro_batches = next(self._batches, None)
        if micro_batches is None:
            return None
        counted = [self._task.count_targets(micro_batch.data) for micro_batch in micro_batches]
        terms = sorted(counted[0])
        real = [counts for counts, micro_batch in zip(counted, micro_batches, strict=True) if micro_batch.samples]
        local = torch.tensor([sum(int(counts[term]) for counts in real) for term in terms], dtype=torch.int64)
        return _Batch(micro_batches, terms, self._world.start_sum(local * self._is_counted))

    def _loss(
        self, step: int, counts: dict[str, int], slow: bool, passes: _Passes, model: nn.Module, micro_batch: MicroBatch
    ) -> Tensor:
        """The micro-batch's share of the step's loss, times the ranks that the engine will average over."""
        self._channel.mark("forward and backward", slow)
        data = tree_map_only(Tensor, self._accelerator.to_device, micro_batch.data)
        is_filler = micro_batch.samples == 0
        batch_norm.mark_filler(self._norms, is_filler)
        self._seed(derive_seed("step", self._task.config.run.seed, step, micro_batch.first_slot))
        start = self._accelerator.mark()
        with self._branches.watching() if self._branches else nullcontext(), self._task.forward_context(model, data):
            sums = self._task.loss(model, data)
        check_loss(self._task, sums, list(counts))
        weights = {term: 0.0 if is_filler else 1 / max(count, 1) for term, count in counts.items()}
        terms = torch.stack([sums[term].float() * weight for term, weight in weights.items()])
        loss = terms.sum()
        passes.losses += torch.cat([loss[None], terms]).detach()
        passes.spans.append((start, self._accelerator.mark()))
        return loss * self._world.dp_size

    def _seed(self, seed: int) -> None:
        seed_globals(seed)
        self._accelerator.seed(seed)
