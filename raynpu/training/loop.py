"""The training loop, for every task, engine and launcher."""

from __future__ import annotations

import gc
import math
from contextlib import closing
from functools import partial
from typing import Any, Literal

import torch

from raynpu.checkpoint.manifest import Progress
from raynpu.config.phases import phase_index, phases_of
from raynpu.data.loader import PhasedBatches, prefetch
from raynpu.engines.base import Engine
from raynpu.models.routing import Loads
from raynpu.optim.schedules import rate_factor
from raynpu.parallel.apply import ParallelModel
from raynpu.storage import Location
from raynpu.tasks.base import Task, has_evaluation, score_of
from raynpu.tasks.batches import training_batches
from raynpu.training.callback_runner import CallbackRunner, RunView
from raynpu.training.ema import Ema
from raynpu.training.evaluation import evaluate
from raynpu.training.guards import Guards
from raynpu.training.job import TrainArguments
from raynpu.training.messages import Training
from raynpu.training.meter import Meter
from raynpu.training.profiling import Profiler
from raynpu.training.saving import Saver
from raynpu.training.step import Stepper
from raynpu.training.worker import Worker

# "stopped" is short of the run's end. "rebuild" asks for new workers, whose engine trains other parameters.
Outcome = Literal["finished", "stopped", "spike", "rebuild"]
# By then the lazy imports are done, and a restart's first steps have not paid for a collection.
_SETTLED_AFTER_STEPS = 10


class Trainer:
    def __init__(
        self,
        worker: Worker,
        task: Task,
        parallel: ParallelModel,
        engine: Engine,
        ema: Ema,
        run: Location,
        arguments: TrainArguments,
        progress: Progress,
    ) -> None:
        self.task = task
        self.engine = engine
        self.run_folder = run
        self.arguments = arguments
        self.progress = progress
        self.config = task.config
        self.channel = worker.channel
        self.world = engine.world
        self.ema = ema
        self.parallel = parallel
        self._cleanup = worker.cleanup
        self.guards = Guards(self.config, engine.options.precision, progress, arguments.steps)
        self.meter = Meter(self.channel, engine, arguments, progress)
        self.profiler = Profiler(worker, run)
        view = RunView(task, engine, self.channel, run, self.meter.report)
        view.scoring = progress.scoring
        self.callbacks = CallbackRunner(view, engine, self.channel, progress.callback_states)
        # Of the present step, for the callbacks.
        self._metrics: dict[str, float] = {}
        score = partial(score_of, task)
        self.saver = Saver(worker, engine, ema, self.callbacks, run, arguments, score, lambda: self._metrics)
        self._save_requested = self._stop_requested = self._needs_rebuild = False

    def run(self, evaluated: dict[str, float] | None, keeps_trainable: bool) -> dict[str, Any]:
        """`evaluated` is what the checkpoint that the run resumes from says of its step.

        With `keeps_trainable`, the parameters that train were chosen before, and `before_training` cannot change them.
        """
        self._metrics = dict(evaluated or {})
        self._call("before_training", keeps_trainable)
        if self._needs_rebuild:
            return self._ending("rebuild")
        if self.world.rank == 0:
            trainable = sum(math.prod(self.parallel.shapes[name]) for name in self.engine.trainable_since)
            self.channel.send(Training(step=self.progress.step, layout=self._layout(), trainable=trainable))
        if not self._score_first_weights():
            return {"outcome": "not started"}
        outcome = self._close_resumed_step(evaluated) or self._train()
        self.channel.mark("saving", slow=True)
        with self.meter.timing("checkpoints"):
            last_shards = self.saver.finish()
        if outcome == "finished":
            self._call("after_training", keeps_trainable=True)
        self.meter.report()
        return self._ending(outcome) | {"last_shards": last_shards}

    def _score_first_weights(self) -> bool:
        """Evaluates the model that a tuning run starts from. Returns False if the job was asked to stop meanwhile."""
        is_wanted = self.arguments.scores_first_weights and self.config.eval.enabled and has_evaluation(self.task)
        if self.progress.step > 0 or not is_wanted:
            return True
        # No checkpoint holds these weights, so the score is not shown to the callbacks, and cannot be the best.
        with self.meter.timing("evaluation"):
            metrics = evaluate(self.task, self.engine, self.channel, self.run_folder, step=0)
        self.meter.report(metrics)
        return metrics is not None

    def _train(self) -> Outcome:
        config = self.config
        progress = self.progress
        last_step = self.arguments.steps
        first_step = progress.step + 1
        batches = training_batches(self.task, self.world.dp_size, self.world.dp_rank)
        with closing(prefetch(batches, range(progress.step, last_step), config.train.loader_workers)) as loader:
            stepper = Stepper(self.task, self.parallel, self.engine, self.channel, loader)
            for step in range(first_step, last_step + 1):
                rate = config.optimizer.lr * rate_factor(config.schedule, step, last_step)
                self.engine.optimizer.set_rate(rate)
                scale = self.guards.loss_scale
                skip = step in self.arguments.skipped_steps
                begins_phase = self._begin_step(step, batches)
                self.profiler.before(step)
                with self.meter.timing("steps"):
                    is_slow = step == first_step or begins_phase or self.profiler.covers(step)
                    result = stepper.run(step, scale, partial(self._flags, step), skip, is_slow)
                interrupted, timer_rang, no_snapshot = result.flags
                progress.step = step
                if result.loss is None or result.grad_norm is None:
                    progress.skipped_steps.append(step)
                elif self.guards.is_spike(result.loss):
                    return "spike"
                elif self.guards.count_update(result.loss, result.grad_norm):
                    self._balance_experts(result.expert_loads)
                    self.ema.update(progress.updates)
                self._metrics = self.meter.record(result, rate, scale)
                self._call("after_step")
                if step == first_step + _SETTLED_AFTER_STEPS:
                    self._freeze_lasting_objects()
                self._save_requested |= timer_rang or _is_multiple(step, config.checkpoint.every)
                self._save_requested |= step in config.checkpoint.at
                self.profiler.after(step, last=interrupted or self._is_last_step)
                if outcome := self._close_step(interrupted, snapshot=not no_snapshot):
                    self.profiler.after(step, last=True)
                    return outcome
        raise AssertionError("The last step ends the run.")

    def _freeze_lasting_objects(self) -> None:
        """Python's collector would walk them again and again, on each rank at another step, and all would wait."""
        if self.world.size > 1:
            gc.collect()
            gc.freeze()
            self._cleanup.callback(gc.unfreeze)

    def _balance_experts(self, loads: Loads | None) -> None:
        routing = self.parallel.routing
        if routing and loads:
            self.progress.expert_loads = loads
            routing.remember(loads)
            routing.move_biases(loads)

    def _begin_step(self, step: int, batches: PhasedBatches) -> bool:
        """Returns whether it is the first of a phase, which may take far longer than the steps before it."""
        own, within = batches.locate(step)
        self.meter.set_phase(phase_index(batches.phases, step), own.layout)
        if within == 0 and step > 1 and self._changes_data(step):
            # Other data has another loss, which is no spike.
            self.progress.recent_losses.clear()
        return within == 0

    def _changes_data(self, step: int) -> bool:
        spec = self.task.data_spec
        index = phase_index(phases_of(self.config), step)
        return spec.phase_samples(index) is not spec.phase_samples(index - 1)

    def _flags(self, step: int) -> list[bool]:
        return [self.channel.stop_requested, self.saver.timer_rang, self.saver.objects_to_snapshot(step)]

    def _close_resumed_step(self, evaluated: dict[str, float] | None) -> Outcome | None:
        """A run may have been saved before that step's evaluation, or after its last step."""
        if self.progress.step == 0:
            return None
        is_requested = self._save_requested or (self._stop_requested and not self.progress.stopped_by_callback)
        if is_requested or (evaluated is None and self._evaluation_is_due()):
            self._save_requested = True
            return self._close_step(interrupted=False, snapshot=False, metrics=evaluated)
        if self._is_last_step:
            self.meter.report(evaluated)
            return "finished"
        return None

    def _close_step(self, interrupted: bool, snapshot: bool, metrics: dict[str, float] | None = None) -> Outcome | None:
        """Evaluates and saves where due. Returns how the attempt ends, if it ends here."""
        progress = self.progress
        is_best = False
        if metrics is None and self._evaluation_is_due() and not interrupted:
            metrics = self._evaluate()
            interrupted = metrics is None
            is_best = self._is_best(metrics)
        progress.stopped_by_callback |= self._stop_requested and progress.step < self.arguments.steps
        if progress.stopped_by_callback:
            self.meter.report_last_step(self._metrics)
        outcome = self._outcome(interrupted)
        # A save waits out a streak of non-finite gradients, whose weights may be the cause.
        gradient_is_finite = not progress.nonfinite_streak
        if outcome or (self._save_requested and gradient_is_finite) or (is_best and self.task.checkpoints_best):
            self._save_requested = False
            self.channel.mark("saving", slow=True)
            with self.meter.timing("checkpoints"):
                # A node that is being taken away may be gone before the storage has the state.
                if interrupted and gradient_is_finite:
                    self.saver.snapshot(progress, metrics)
                self.saver.save(progress, metrics, is_best)
        elif snapshot and gradient_is_finite:
            self.channel.mark("snapshot")
            with self.meter.timing("checkpoints"):
                self.saver.snapshot(progress, metrics)
        return outcome

    def _outcome(self, interrupted: bool) -> Outcome | None:
        if interrupted:
            return "stopped"
        if self._is_last_step:
            return "finished"
        return "rebuild" if self._needs_rebuild else None

    def _evaluate(self) -> dict[str, float] | None:
        with self.meter.timing("evaluation"), self.ema.applied():
            metrics = evaluate(self.task, self.engine, self.channel, self.run_folder, self.progress.step)
        self.meter.report(metrics)
        if metrics is not None:
            self._metrics |= metrics
            self._call("after_evaluation")
        return metrics

    def _call(self, hook: str, keeps_trainable: bool = False) -> None:
        with self.meter.timing("evaluation"):
            requests = self.callbacks.call(hook, self.progress.step, self._metrics)
        self._save_requested |= requests.save
        self._stop_requested |= requests.stop
        if requests.changes_trainable and keeps_trainable:
            self._undo_change_of_trainable(hook)
        elif requests.changes_trainable or self._needs_rebuild:
            self._follow_change_of_trainable()

    def _follow_change_of_trainable(self) -> None:
        earlier = self.engine.trainable_since
        updates = self.progress.updates
        since = {name: earlier.get(name, updates) for name in sorted(self.callbacks.agreed_trainable())}
        self.progress.trainable_since = since
        if self.engine.can_change_trainable:
            self.engine.set_trainable(since)
        else:
            self._needs_rebuild = since != earlier

    def _undo_change_of_trainable(self, hook: str) -> None:
        for name, parameter in self.engine.model.named_parameters():
            parameter.requires_grad_(name in self.engine.trainable_since)
        if hook == "before_training":
            self.channel.warn(
                f"The parameters that trained at step {self.progress.step} go on training, whatever a callback's "
                "before_training sets. To choose anew, change the callbacks or their arguments in the config."
            )

    @property
    def _is_last_step(self) -> bool:
        return self.progress.step == self.arguments.steps or self._stop_requested or self.progress.stopped_by_callback

    def _is_best(self, metrics: dict[str, float] | None) -> bool:
        score = score_of(self.task, metrics)
        best = self.progress.best_score
        if score is not None and (best is None or score < best):
            self.progress.best_score = score
            return True
        return False

    def _evaluation_is_due(self) -> bool:
        options = self.config.eval
        due = self._is_last_step or _is_multiple(self.progress.step, options.every)
        return due and options.enabled and has_evaluation(self.task)

    def _ending(self, outcome: Outcome) -> dict[str, Any]:
        trainable = {"trainable_since": self.progress.trainable_since} if outcome == "rebuild" else {}
        return {"outcome": outcome, "step": self.progress.step} | (trainable if self.world.rank == 0 else {})

    def _layout(self) -> dict[str, Any]:
        options = self.engine.options
        return {
            "workers": self.world.size,
            "micro_batches": options.layout.micro_batches,
            "engine": self.config.engine.label,
            "precision": options.precision,
            "device": self.world.accelerator.kind,
            "threads": torch.get_num_threads() if self.world.accelerator.kind == "cpu" else None,
        }


def _is_multiple(step: int, interval: int | None) -> bool:
    return bool(interval and step % interval == 0)
