"""Chooses the next setting that saves a device's memory and leaves a run's results as they are."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from raynpu.config.layers import Tree
from raynpu.config.phases import phase_index, phases_of
from raynpu.config.schema import Config
from raynpu.config.settings import with_settings
from raynpu.data.batch_layout import BatchLayout
from raynpu.driver.plan import Plan
from raynpu.driver.plan_summary import suggested_overrides
from raynpu.errors import InputError
from raynpu.planner import memory
from raynpu.planner.layout import Layout
from raynpu.plugins import is_import_path
from raynpu.tasks.additivity import term_that_depends_on_the_split

MICRO_BATCH = "train.micro_batch_size"
EVAL_MICRO_BATCH = "eval.micro_batch_size"
RECOMPUTING = "engine.activation_checkpointing"
_SHARES = (0.25, 0.5, 0.75, True)
# A setting whose estimate exceeds the memory by more than this factor is not worth a restart.
_HOPELESS = 1.1


def smaller_evaluation(config: Config, workers: int) -> Tree:
    """Returns the setting that halves an evaluation's micro-batch, or nothing if that is one sample already."""
    groups = max(workers // config.engine.workers_per_sample, 1)
    limit = config.eval.micro_batch_size or config.train.micro_batch_size
    size = BatchLayout(config.train.batch_size, groups, limit).micro_batch_size
    return {EVAL_MICRO_BATCH: next(_halves(size))} if size > 1 else {}


@dataclass
class TrainingOptions:
    """The ways to take less memory in the step at which `workers` ranks on this kind of `device` ran out of it."""

    plan: Plan
    step: int
    workers: int
    device: str
    # What a device has in all, and what of that tensors can take. Both are None for a CPU.
    device_mb: float | None
    room_mb: float | None

    def next_change(self, is_free: Callable[[str], bool]) -> Tree:
        """Returns a smaller micro-batch, or else more recomputing, or else nothing. Only a free key may change."""
        if is_free(MICRO_BATCH) and (limits := list(self._smaller_micro_batches())) and not self.micro_batch_effect:
            return self._first_with_a_chance(MICRO_BATCH, limits)
        if is_free(RECOMPUTING):
            now = self.plan.config.engine.activation_checkpointing
            shares = [share for share in _SHARES if share > float(now) and self.plan.task.model_spec.recomputes(share)]
            return self._first_with_a_chance(RECOMPUTING, shares)
        return {}

    @cached_property
    def micro_batch_effect(self) -> str | None:
        """Why another micro-batch would change the run's results, or None if it would not."""
        task = self.plan.task
        if effect := task.model_spec.micro_batch_effect():
            return effect
        if is_import_path(task.config.task) and (term := term_that_depends_on_the_split(task)):
            return f"the loss {term!r} of two samples is not the sum of their own"
        return None

    def advice(self, failed: Config) -> str:
        """Returns a sentence with the layout that `raynpu plan` finds, given that the settings `failed` do not fit."""
        too_much_mb = memory.estimate_mb(self._layout(failed))["total"] / memory.USABLE_SHARE
        gigabytes = min(self.device_mb or too_much_mb, 0.99 * too_much_mb) / 1024
        config = with_settings(self.plan.config, {"cluster.device_memory_gb": gigabytes})
        first_step = phases_of(config)[self._phase].first_step
        if overrides := suggested_overrides(self.plan.task, self._layout(config), first_step):
            return f"`raynpu plan` finds that this layout fits: {' '.join(overrides)}"
        return "`raynpu plan` finds no layout that fits. Take a smaller model or smaller samples."

    @property
    def _phase(self) -> int:
        return phase_index(phases_of(self.plan.config), max(self.step, 1))

    def _smaller_micro_batches(self) -> Iterator[int]:
        """Yields values of `train.micro_batch_size` that halve the micro-batch of the step's phase, again and again."""
        config = self.plan.config
        phase = phases_of(config)[self._phase]
        first_length = phases_of(config)[0].seq_len or 1
        # A phase with a longer context shrinks the limit in proportion.
        length = max(phase.seq_len or 1, first_length)
        now = self.plan.layout(self.workers, phase).micro_batch_size
        for size in _halves(now):
            limit = -(-size * length // first_length)
            layout = self._layout(with_settings(config, {MICRO_BATCH: limit})).batch
            try:
                self.plan.task.model_spec.check_batches(layout)
            except InputError:
                return
            # It has no effect where the user has given the phase a micro-batch of its own.
            if layout.micro_batch_size < now:
                yield limit

    def _first_with_a_chance(self, key: str, values: list[int] | list[float]) -> Tree:
        """Returns the first of the values that the planner does not rule out, or else the last."""
        for value in values:
            sizes = memory.estimate_mb(self._layout(with_settings(self.plan.config, {key: value})))
            needed_mb = sizes["total"] - sizes.get("hccl", 0)
            is_unknown = self.room_mb is None or not sizes["activations"]
            if is_unknown or needed_mb <= _HOPELESS * (self.room_mb or 0) or value == values[-1]:
                return {key: value}
        return {}

    def _layout(self, config: Config) -> Layout:
        """Returns the planner's view of the step's phase under this config."""
        phase = phases_of(config)[self._phase]
        batch = {"train.batch_size": phase.batch_size, MICRO_BATCH: phase.micro_batch_size}
        config = with_settings(config, batch | {"cluster.device": self.device})
        size = replace(self.plan.size, cost=self.plan.costs[self._phase])
        return Layout(config, size, config.engine, self.workers, phase.micro_batch_size)


def _halves(size: int) -> Iterator[int]:
    while size > 1:
        size = -(-size // 2)
        yield size
