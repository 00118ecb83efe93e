"""The training loop, for every task, engine and launcher."""

from __future__ import annotations

from contextlib import closing
from functools import partial
from typing import Any

import torch

from raynpu.checkpoint.manifest import Progress
from raynpu.data.loader import Batches, prefetch
from raynpu.engines.base import Engine
from raynpu.optim.schedules import rate_factor
from raynpu.storage import Location
from raynpu.tasks.base import Task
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


class Trainer:
    def __init__(
        self,
        worker: Worker,
        task: Task,
        engine: Engine,
        average: Ema,
        run: Location,
        arguments: TrainArguments,
        progress: Progress,
    ) -> None:
        self.task, self.engine, self.run_folder, self.arguments, self.progress = task, engine, run, arguments, progress
        self.config, self.channel, self.world = task.config, worker.channel, engine.world
        self.average = average
        self.guards = Guards(self.config, engine.options.precision, progress, arguments.steps)
        self.meter = Meter(self.channel, engine, arguments, progress)
        self.profiler = Profiler(worker, run)
        self.saver = Saver(worker, engine, average, run, arguments)

    def run(self, evaluated: dict[str, float] | None) -> dict[str, Any]:
        """`evaluated` is what the checkpoint that the run resumes from says of its step."""
        if self.world.rank == 0:
            self.channel.send(Training(step=self.progress.step, layout=self._layout()))
        stopped = False
        if self.progress.step and evaluated is None and self._evaluation_is_due():
            stopped = self._close_step(stop=False, save=True)
        elif self.progress.step == self.arguments.steps:
            self.meter.report(evaluated)
        outcome = "stopped" if stopped else self._train()
        self.channel.mark("saving", slow=True)
        with self.meter.timing("checkpoints"):
            self.saver.wait()
        self.meter.report()
        return {"outcome": outcome, "step": self.progress.step}

    def _train(self) -> str:
        config, progress, last_step = self.config, self.progress, self.arguments.steps
        samples, first_step = self.task.dataset("train"), progress.step + 1
        assert samples is not None
        batches = Batches(
            samples,
            self.task.collate,
            self.engine.options.layout,
            self.world.dp_rank,
            config.run.seed,
            augment=self.task._augment,
        )
        with closing(prefetch(batches, range(progress.step, last_step), config.train.loader_workers)) as loader:
            stepper, save = Stepper(self.task, self.engine, self.channel, loader), False
            for step in range(first_step, last_step + 1):
                rate = config.optimizer.lr * rate_factor(config.schedule, step, last_step)
                self.engine.optimizer.set_rate(rate)
                scale, skip = self.guards.loss_scale, step in self.arguments.skipped_steps
                self.profiler.before(step)
                with self.meter.timing("steps"):
                    is_slow = step == first_step or self.profiler.covers(step)
                    result = stepper.run(step, scale, partial(self._flags, step), skip, is_slow)
                stop, timer_rang, no_snapshot = result.flags
                progress.step = step
                if result.loss is None or result.grad_norm is None:
                    progress.skipped_steps.append(step)
                elif self.guards.is_spike(result.loss):
                    return "spike"
                elif self.guards.count_update(result.loss, result.grad_norm):
                    self.average.update(progress.updates)
                self.meter.record(result, rate, scale)
                self.profiler.after(step, last=stop or step == last_step)
                # A save waits out a streak of non-finite gradients, whose weights may be the cause.
                save |= timer_rang or _is_multiple(step, config.checkpoint.every) or step in config.checkpoint.at
                is_sound = not progress.nonfinite_streak
                if self._close_step(stop, save and is_sound, snapshot=is_sound and not no_snapshot):
                    return "stopped"
                save &= bool(progress.nonfinite_streak)
        return "finished"

    def _flags(self, step: int) -> list[bool]:
        return [self.channel.stop_requested, self.saver.timer_rang, self.saver.objects_to_snapshot(step)]

    def _close_step(self, stop: bool, save: bool, snapshot: bool = False) -> bool:
        """Evaluate and save where due. Returns whether the run stops short of its end."""
        metrics, is_best = None, False
        if self._evaluation_is_due() and not stop:
            with self.meter.timing("evaluation"), self.average.applied():
                metrics = evaluate(self.task, self.engine, self.channel, self.run_folder, self.progress.step)
            is_best = self._is_best(metrics)
            save |= is_best and self.task._saves_best
            stop = metrics is None
            self.meter.report(metrics)
        if save or stop or self.progress.step == self.arguments.steps:
            self.channel.mark("saving", slow=True)
            with self.meter.timing("checkpoints"):
                self.saver.save(self.progress, metrics, is_best)
        elif snapshot:
            self.channel.mark("snapshot")
            with self.meter.timing("checkpoints"):
                self.saver.snapshot(self.progress, metrics)
        return stop

    def _is_best(self, metrics: dict[str, float] | None) -> bool:
        score, best = self.task._score(metrics), self.progress.best_score
        if score is not None and (best is None or score < best):
            self.progress.best_score = score
            return True
        return False

    def _evaluation_is_due(self) -> bool:
        options, step = self.config.eval, self.progress.step
        due = step == self.arguments.steps or _is_multiple(step, options.every)
        return due and options.enabled and self.task.dataset(options.split) is not None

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
