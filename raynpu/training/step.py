"""One optimizer step over a global batch.

The result does not depend on how the batch is split into ranks and micro-batches. The targets are counted over all
ranks first, and each micro-batch's summed loss is divided by that count.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raynpu.config.optimization import CustomOptimizerConfig
from raynpu.data.loader import MicroBatch
from raynpu.data.order import derive_seed
from raynpu.data.seeding import seed_globals
from raynpu.distributed import batch_norm
from raynpu.distributed.torch_private import map_tensors
from raynpu.distributed.world import PendingSum
from raynpu.engines.base import Engine, stored_buffers
from raynpu.models.routing import Loads, Routing
from raynpu.parallel.apply import ParallelModel
from raynpu.tasks.base import METRICS, Task
from raynpu.tasks.contract import check_loss
from raynpu.training.branches import BranchWatch, check_signatures
from raynpu.training.buffers import SavedBuffers
from raynpu.training.channel import DriverChannel
from raynpu.training.probes import Probes

_BALANCING = "balancing"


class StepFlags(NamedTuple):
    """Requests that any one rank may make, and that all ranks must then follow at the same step."""

    # The job was asked to save and stop.
    interrupted: bool = False
    # `checkpoint.every_minutes` have passed since the last save.
    save_is_due: bool = False
    # No snapshot may be taken after this step.
    skip_snapshot: bool = False


@dataclass(frozen=True)
class StepResult:
    """The result of a step. Everything but `own_loss` and the two timings is the same on all ranks."""

    # Both are None for a step that the spike guard skips. After a spike the norm is NaN, and there was no update.
    loss: float | None
    grad_norm: float | None
    # Each term's share of the loss.
    loss_terms: dict[str, float]
    # A flag is set if any rank set it.
    flags: StepFlags
    # Only a mixture of experts has these two.
    expert_loads: Loads | None
    expert_metrics: dict[str, float]
    data_wait_s: float
    # The time spent on loading and on forward passes. This is the rank's own work, without waits for other ranks.
    busy_s: float
    # This rank's part of the loss, still on the device.
    own_loss: Tensor


class Replay(NamedTuple):
    """The result of passes that have changed nothing."""

    loss: float
    own_loss: float
    # Whether the gradient was finite on all ranks.
    is_finite: bool


@dataclass(frozen=True)
class _Batch:
    """This rank's part of a global batch. It is pinned and counted in the background."""

    micro_batches: Future[list[MicroBatch]]
    # The names of the loss terms.
    terms: list[str]
    # Summed over all ranks: each term's number of targets, and then the tokens that the routers are balanced on.
    counts: PendingSum


@dataclass
class _StepState:
    """What the forward passes of one step share on this rank."""

    step: int
    # Each loss term's number of targets in the global batch.
    counts: dict[str, int]
    routed_tokens: int
    loss_scale: float
    is_slow: bool
    # The loss and then its terms, summed over the micro-batches so far.
    losses: Tensor
    # The device events recorded before and after each forward pass.
    spans: list[tuple[Any, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class _PendingTotals:
    """The all-reduces that run during the optimizer's update."""

    # In order: the loss, its terms, the balancing loss if there is one, the flags, and the branch signature.
    sums: PendingSum
    expert_loads: PendingSum | None
    has_balancing_loss: bool
    local_signature: int


class Stepper:
    """Takes optimizer steps on one rank. It loads one batch ahead."""

    def __init__(
        self,
        task: Task,
        parallel: ParallelModel,
        engine: Engine,
        channel: DriverChannel,
        batches: Iterator[list[MicroBatch]],
        is_spike: Callable[[float], bool],
    ) -> None:
        self._is_spike = is_spike if task.config.recovery.spike_guard.enabled else None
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
        self._stored_buffers = stored_buffers(engine.model)
        self._next_batch = self._load_batch()

    def begin(self, step: int, loss_scale: float) -> None:
        """Moves on to the next batch, for the step with this number. `loss_scale` is that of fp16, or 1."""
        assert self._next_batch is not None
        self._batch = self._next_batch
        self.step = step
        self._loss_scale = loss_scale
        self._buffers_before = SavedBuffers(self._engine.model, self._stored_buffers)

    @property
    def micro_batches(self) -> list[MicroBatch]:
        """This rank's part of the current step's batch."""
        return self._batch.micro_batches.result()

    def restore_buffers(self) -> None:
        """Undoes what the current step's passes did to the model's buffers, such as BatchNorm's statistics."""
        self._buffers_before.restore()

    def run(self, local_flags: Callable[[], StepFlags], skip: bool, slow: bool) -> StepResult:
        """Takes the current step. Every rank calls this, and may call it again if there was no update.

        Args:
            local_flags: Returns this rank's flags. It is called after the backward pass, so that they are current.
            skip: Whether to consume the batch without a forward pass or an update.
            slow: Whether the watchdog should allow this step the time limit of slow work.
        """
        routing = self._routing
        self._channel.mark("forward and backward", slow, step=self.step)
        state = self._new_state(slow)
        if not skip:
            self._engine.forward_backward(self.micro_batches, partial(self._loss, state), state.loss_scale)

        # The device is still computing, so the host loads and counts the next batch meanwhile.
        self._channel.mark("loading data", slow)
        started = time.perf_counter()
        if self._next_batch is self._batch:
            self._next_batch = self._load_batch()
        data_wait_s = time.perf_counter() - started

        self._channel.mark("update", slow)
        totals = self._start_all_reduce(state.losses, local_flags(), skip)
        grad_norm = None if skip else self._update(totals, state)

        loss, terms, flags = self._finish_all_reduce(totals, state)
        expert_loads = routing.by_layer(totals.expert_loads.result()) if routing and totals.expert_loads else None
        return StepResult(
            loss=None if skip else loss,
            grad_norm=grad_norm,
            loss_terms={} if skip else terms,
            flags=flags,
            expert_loads=expert_loads,
            expert_metrics=routing.metrics_of(expert_loads) if routing and expert_loads else {},
            data_wait_s=data_wait_s,
            busy_s=data_wait_s + self._forward_s(state),
            own_loss=state.losses[0],
        )

    def replay(self, micro_batches: list[MicroBatch], probes: Probes | None = None, eager: bool = True) -> Replay:
        """Runs forward and backward passes as the current step does, and changes nothing. Every rank calls this.

        With `eager`, a compiled model runs uncompiled, since hooks and plain operators would have it compiled anew.
        """
        model = self._engine.model
        state = self._new_state(is_slow=True)
        buffers = SavedBuffers(model, [name for name, _ in model.named_buffers()])
        indices = {id(micro_batch): index for index, micro_batch in enumerate(micro_batches)}

        def loss_of(model: nn.Module, micro_batch: MicroBatch) -> Tensor:
            if probes is None:
                return self._loss(state, model, micro_batch)
            probes.begin_micro_batch(indices[id(micro_batch)], micro_batch.samples)
            loss = self._loss(state, model, micro_batch)
            probes.measure_loss(loss)
            return loss

        with ExitStack() as stack:
            if self._task.config.engine.compile and eager:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if probes:
                stack.enter_context(probes.attached())
            self._engine.forward_backward(micro_batches, loss_of, state.loss_scale)
        is_finite = self._engine.discard_gradients()
        buffers.restore()
        loss, *_ = self._finish_all_reduce(self._start_all_reduce(state.losses, StepFlags(), skip=True), state)
        self._forward_s(state)
        return Replay(loss, float(state.losses[0]), not self._world.any_rank(not is_finite))

    def _new_state(self, is_slow: bool) -> _StepState:
        *targets, routed_tokens = self._batch.counts.result()
        counts = dict(zip(self._batch.terms, targets, strict=True))
        losses = torch.zeros(1 + len(counts), device=self._accelerator.device)
        if self._routing:
            self._routing.begin_step()
        return _StepState(self.step, counts, routed_tokens, self._loss_scale, is_slow, losses)

    def _update(self, totals: _PendingTotals, state: _StepState) -> float:
        """Updates the weights, unless the gradient is not finite or the loss has spiked. Returns the gradient norm."""
        # This costs a wait, but only the weights from before the update can explain a spike.
        if self._is_spike and self._is_spike(self._finish_all_reduce(totals, state)[0]):
            self._engine.discard_gradients()
            return math.nan
        if self._has_custom_optimizer:
            # If the optimizer adds noise, ranks that hold the same weights must add the same noise.
            self._seed(derive_seed("update", self._task.config.run.seed, state.step))
        return self._engine.step(state.loss_scale)

    def _loss(self, state: _StepState, model: nn.Module, micro_batch: MicroBatch) -> Tensor:
        """Runs a micro-batch's forward pass, and returns the loss to call `backward` on."""
        self._channel.mark("forward and backward", state.is_slow)
        data = map_tensors(self._accelerator.to_device, micro_batch.data)
        # All ranks run equally many micro-batches, so a rank that has run out of samples runs a filler of weight zero.
        is_filler = micro_batch.samples == 0
        world = self._world
        batch_norm.mark_filler(self._norms, is_filler, micro_batch.has_fillers)
        self._seed(derive_seed("step", self._task.config.run.seed, state.step, micro_batch.first_slot))
        with ExitStack() as stack:
            # A pipeline stage other than the last has no loss, and leaves this block by an exception.
            start = self._accelerator.mark()
            stack.callback(lambda: state.spans.append((start, self._accelerator.mark())))
            if self._branches:
                stack.enter_context(self._branches.watching())
            if self._routing:
                stack.enter_context(self._watching_routers(self._routing, state, micro_batch))
            stack.enter_context(self._task.forward_context(model, data))
            sums = self._task.loss(model, data)
        check_loss(self._task, sums, list(state.counts))
        weights = {term: 0.0 if is_filler else 1 / max(count, 1) for term, count in state.counts.items()}
        terms = torch.stack([sums[term].float() * weight for term, weight in weights.items()])
        trained = [value for term, value in zip(weights, terms, strict=True) if not term.startswith(METRICS)]
        loss = (terms if len(trained) == len(terms) else torch.stack(trained)).sum()
        state.losses += torch.cat([loss[None], terms]).detach()
        # The engine averages gradients over the data-parallel ranks, and this factor turns that into a sum.
        return loss * world.dp_size

    def _start_all_reduce(self, losses: Tensor, flags: StepFlags, skip: bool) -> _PendingTotals:
        """Starts to sum the losses, the flags and the experts' loads over all ranks, without waiting."""
        routing = self._routing
        world = self._world
        signature = self._branches.take_signature() if self._branches else 0
        flags_and_signature = self._accelerator.to_device(torch.tensor([*flags, signature], dtype=torch.float32))
        # Ranks that share a sample have the same task loss, so it is counted once. Each has its own balancing loss.
        balancing = [routing.loss[None]] if routing and routing.has_loss else []
        sums = world.start_sum(torch.cat([losses * world.is_counted, *balancing, flags_and_signature]))
        loads = world.start_sum(routing.counts.flatten()) if routing and not skip else None
        # Queued now, the copies to the host arrive with the gradient norm and cost no further wait for the device.
        for pending in filter(None, (sums, loads, self._next_batch.counts if self._next_batch else None)):
            pending.fetch()
        return _PendingTotals(sums, loads, bool(balancing), signature)

    def _finish_all_reduce(
        self, totals: _PendingTotals, state: _StepState
    ) -> tuple[float, dict[str, float], StepFlags]:
        """Returns the global loss, its terms and the flags, and checks that all ranks took the same branches."""
        loss, *rest, signatures = totals.sums.result()
        engine = self._task.config.engine.label
        check_signatures(totals.local_signature, signatures, self._world.size, state.step, engine)
        terms = {term: rest.pop(0) for term in state.counts}
        if totals.has_balancing_loss:
            balancing_loss = rest.pop(0)
            loss += balancing_loss
            terms[_BALANCING] = terms.get(_BALANCING, 0) + balancing_loss
        return loss, terms, StepFlags(*map(bool, rest))

    def _load_batch(self) -> _Batch | None:
        """Takes the next batch, and starts to pin it and to all-reduce its counts. Returns None after the last."""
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
        return [each._replace(data=map_tensors(self._accelerator.pinned, each.data)) for each in micro_batches]

    def _count_routed(self, counts: dict[str, int], data: object) -> int:
        """Counts the tokens of a micro-batch that the routers are balanced on."""
        is_real = self._task.real_tokens(data)
        return int(max(counts.values()) if is_real is None else is_real.sum())

    def _watching_routers(
        self, routing: Routing, state: _StepState, micro_batch: MicroBatch
    ) -> AbstractContextManager[None]:
        is_real = self._task.real_tokens(micro_batch.data)
        return routing.watching(
            None if is_real is None else self._accelerator.to_device(is_real),
            token_weight=1 / max(state.routed_tokens, 1) if micro_batch.samples else 0.0,
            gradient_scale=state.loss_scale * self._world.dp_size,
        )

    def _forward_s(self, state: _StepState) -> float:
        """Returns the seconds that the forward passes took on the device, without waits for other pipeline stages."""

        def seconds(spans: list[tuple[Any, Any]]) -> float:
            return sum(start.elapsed_time(end) for start, end in spans) / 1000

        return seconds(state.spans) - seconds(self._stage.links.take_waits() if self._stage else [])

    def _seed(self, seed: int) -> None:
        seed_globals(seed)
        self._accelerator.seed(seed)
