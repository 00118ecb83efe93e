"""One optimizer step over a global batch, with the same result however that batch is cut."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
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
from raynpu.models.routing import Loads, Routing
from raynpu.parallel.apply import ParallelModel
from raynpu.tasks.base import Task
from raynpu.tasks.contract import check_loss
from raynpu.training.branches import BranchWatch, check_signatures
from raynpu.training.channel import DriverChannel

_BALANCING = "balancing"


@dataclass(frozen=True)
class StepResult:
    # Both are None for a step that the spike guard skips.
    loss: float | None
    grad_norm: float | None
    # Each term's share of the loss.
    loss_terms: dict[str, float]
    # Each is true if any rank raised it.
    flags: list[bool]
    # Of a mixture of experts.
    expert_loads: Loads | None
    expert_metrics: dict[str, float]
    data_wait_s: float
    # Loading and forward passes: this rank's own work, without its waiting for the others.
    busy_s: float


@dataclass(frozen=True)
class _Batch:
    micro_batches: Future[list[MicroBatch]]
    terms: list[str]
    # Of each term's targets, and then of the tokens that routers are balanced on.
    counts: PendingSum


@dataclass
class _Passes:
    """What a step's forward passes on this rank are given, and what they leave behind."""

    step: int
    counts: dict[str, int]
    routed_tokens: int
    loss_scale: float
    is_slow: bool
    # The loss, followed by its terms.
    losses: Tensor
    # The device's marks before and after each.
    spans: list[tuple[Any, Any]] = field(default_factory=list)


class Stepper:
    def __init__(
        self,
        task: Task,
        parallel: ParallelModel,
        engine: Engine,
        channel: DriverChannel,
        batches: Iterator[list[MicroBatch]],
    ) -> None:
        self._task = task
        self._engine = engine
        self._channel = channel
        self._batches = batches
        self._world = engine.world
        self._accelerator = engine.world.accelerator
        self._routing = parallel.routing
        self._stage = parallel.stage
        self._norms = [module for module in engine.model.modules() if isinstance(module, nn.BatchNorm2d)]
        self._has_custom_optimizer = isinstance(task.config.optimizer, CustomOptimizerConfig)
        options = task.config.engine
        # A pipeline's stages call different modules by design, and its models have no branches.
        may_branch = not options.is_ddp and self._world.size > 1 and not self._stage
        self._branches = BranchWatch(engine.model, options.stage >= 2) if may_branch else None
        self._pinning = ThreadPoolExecutor(1, "raynpu-pinning", self._accelerator.bind_thread)
        self._upcoming = self._load()

    def run(self, step: int, loss_scale: float, flags: Callable[[], list[bool]], skip: bool, slow: bool) -> StepResult:
        batch = self._upcoming
        routing = self._routing
        world = self._world
        assert batch is not None
        self._channel.mark("forward and backward", slow, step=step)
        *targets, routed_tokens = batch.counts.result()
        counts = dict(zip(batch.terms, targets, strict=True))
        losses = torch.zeros(1 + len(counts), device=self._accelerator.device)
        passes = _Passes(step, counts, routed_tokens, loss_scale, slow, losses)
        if routing:
            routing.begin_step()
        if not skip:
            self._engine.forward_backward(batch.micro_batches.result(), partial(self._loss, passes), loss_scale)
        # A device is still computing, so the next batch is loaded and counted meanwhile.
        self._channel.mark("loading data", slow)
        started = time.perf_counter()
        self._upcoming = self._load()
        data_wait_s = time.perf_counter() - started
        self._channel.mark("update", slow)
        signature = self._branches.take_signature() if self._branches else 0
        raised = self._accelerator.to_device(torch.tensor([*flags(), signature], dtype=torch.float32))
        # Unlike the task's terms, the balancing loss has a part on every rank.
        balancing = [routing.loss[None]] if routing and routing.has_loss else []
        totals = world.start_sum(torch.cat([losses * world.is_counted, *balancing, raised]))
        loads = world.start_sum(routing.counts.flatten()) if routing and not skip else None
        for pending in filter(None, (totals, loads, self._upcoming.counts if self._upcoming else None)):
            pending.fetch()
        if self._has_custom_optimizer:
            # Ranks that hold the same weights must add the same noise to them.
            self._seed(derive_seed("update", self._task.config.run.seed, step))
        grad_norm = None if skip else self._engine.step(loss_scale)
        loss, *others, signatures = totals.result()
        check_signatures(signature, signatures, world.size, step, self._task.config.engine.label)
        terms = {term: others.pop(0) for term in counts}
        if balancing:
            loss += (balancing_loss := others.pop(0))
            terms[_BALANCING] = terms.get(_BALANCING, 0) + balancing_loss
        expert_loads = routing.by_layer(loads.result()) if routing and loads else None
        return StepResult(
            loss=None if skip else loss,
            grad_norm=grad_norm,
            loss_terms={} if skip else terms,
            flags=[bool(flag) for flag in others],
            expert_loads=expert_loads,
            expert_metrics=routing.metrics_of(expert_loads) if routing and expert_loads else {},
            data_wait_s=data_wait_s,
            busy_s=data_wait_s + self._forward_s(passes),
        )

    def _load(self) -> _Batch | None:
        micro_batches = next(self._batches, None)
        if micro_batches is None:
            return None
        counted = [self._task.count_targets(micro_batch.data) for micro_batch in micro_batches]
        terms = sorted(counted[0])
        real = [(counts, each.data) for counts, each in zip(counted, micro_batches, strict=True) if each.samples]
        targets = [sum(int(counts[term]) for counts, _ in real) for term in terms]
        routed = sum(self._count_routed(counts, data) for counts, data in real) if self._routing else 0
        local = torch.tensor([*targets, routed], dtype=torch.int64)
        pinned = self._pinning.submit(self._pinned, micro_batches)
        return _Batch(pinned, terms, self._world.start_sum(local * self._world.is_counted))

    def _pinned(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        return [
            each._replace(data=tree_map_only(Tensor, self._accelerator.pinned, each.data)) for each in micro_batches
        ]

    def _count_routed(self, counts: dict[str, int], data: Any) -> int:
        is_real = self._task.real_tokens(data)
        return int(max(counts.values()) if is_real is None else is_real.sum())

    def _loss(self, passes: _Passes, model: nn.Module, micro_batch: MicroBatch) -> Tensor:
        """The micro-batch's share of the step's loss, times the ranks that the engine will average over."""
        self._channel.mark("forward and backward", passes.is_slow)
        data = tree_map_only(Tensor, self._accelerator.to_device, micro_batch.data)
        is_filler = micro_batch.samples == 0
        world = self._world
        batch_norm.mark_filler(self._norms, is_filler, micro_batch.has_fillers)
        self._seed(derive_seed("step", self._task.config.run.seed, passes.step, micro_batch.first_slot))
        with ExitStack() as stack:
            # Before the last stage, the pass leaves through here and has no loss.
            start = self._accelerator.mark()
            stack.callback(lambda: passes.spans.append((start, self._accelerator.mark())))
            if self._branches:
                stack.enter_context(self._branches.watching())
            if self._routing:
                stack.enter_context(self._watching_routers(self._routing, passes, micro_batch))
            stack.enter_context(self._task.forward_context(model, data))
            sums = self._task.loss(model, data)
        check_loss(self._task, sums, list(passes.counts))
        weights = {term: 0.0 if is_filler else 1 / max(count, 1) for term, count in passes.counts.items()}
        terms = torch.stack([sums[term].float() * weight for term, weight in weights.items()])
        loss = terms.sum()
        passes.losses += torch.cat([loss[None], terms]).detach()
        return loss * world.dp_size

    def _watching_routers(self, routing: Routing, passes: _Passes, micro_batch: MicroBatch) -> Any:
        is_real = self._task.real_tokens(micro_batch.data)
        return routing.watching(
            None if is_real is None else self._accelerator.to_device(is_real),
            token_weight=1 / max(passes.routed_tokens, 1) if micro_batch.samples else 0.0,
            gradient_scale=passes.loss_scale * self._world.dp_size,
        )

    def _forward_s(self, passes: _Passes) -> float:
        def seconds(spans: list[tuple[Any, Any]]) -> float:
            return sum(start.elapsed_time(end) for start, end in spans) / 1000

        return seconds(passes.spans) - seconds(self._stage.links.take_waits() if self._stage else [])

    def _seed(self, seed: int) -> None:
        seed_globals(seed)
        self._accelerator.seed(seed)
