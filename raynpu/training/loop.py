"""The training loop, for every task, engine and launcher."""

from __future__ import annotations

import time
from contextlib import closing
from functools import partial
from typing import Any

import torch

from raynpu.checkpoint.manifest import Progress
from raynpu.checkpoint.store import checkpoint_folder
from raynpu.checkpoint.writer import ShardWriter
from raynpu.data.loader import Batches, prefetch
from raynpu.engines.base import Engine
from raynpu.optim.schedules import rate_factor
from raynpu.storage import Location
from raynpu.tasks.base import Task
from raynpu.training.average import Average
from raynpu.training.evaluation import evaluate
from raynpu.training.guards import Guards
from raynpu.training.job import TrainArguments
from raynpu.training.meter import Meter
from raynpu.training.profiling import Profiler
from raynpu.training.step import Stepper
from raynpu.training.worker import Worker


class Trainer:
    def __init__(
        self,
        worker: Worker,
        task: Task,
        engine: Engine,
        average: Average,
        run: Location,
        arguments: TrainArguments,
        progress: Progress,
    ) -> None:
        self.task, self.engine, self.run_folder, self.arguments, self.progress = task, engine, run, arguments, progress
        self.config, self.link, self.world = task.config, worker.link, engine.world
        self.average = average
        self.guards = Guards(self.config, engine.options.precision, progress, arguments.steps)
        self.meter = Meter(self.link, engine, arguments, progress)
        self.profiler = Profiler(worker, run)
        self.writer = ShardWriter(self.world)
        worker.cleanup.callback(self.writer.close)
        self._saved_at = time.monotonic()

    def run(self, evaluated: dict[str, float] | None) -> dict[str, Any]:
        """`evaluated` is what the checkpoint that the run resumes from says of its step."""
        if self.world.rank == 0:
            self.link.send("training", step=self.progress.step, layout=self._layout())
        stopped = False
        if self.progress.step and evaluated is None and self._evaluation_is_due():
            stopped = self._close_step(stop=False, save=True)
        elif self.progress.step == self.arguments.steps:
            self.meter.report(evaluated)
        outcome = "stopped" if stopped else self._train()
        self.link.mark("saving", slow=True)
        with self.meter.timing("checkpoints"):
            self.writer.wait()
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
            stepper, save = Stepper(self.task, self.engine, self.link, loader), False
            for step in range(first_step, last_step + 1):
                rate = config.optimizer.lr * rate_factor(config.schedule, step, last_step)
                self.engine.optimizer.set_rate(rate)
                scale, skip = self.guards.loss_scale, step in self.arguments.skipped_steps
                self.profiler.before(step)
                with self.meter.timing("steps"):
                    result = stepper.run(
                        step, scale, self._flags, skip, step == first_step or self.profiler.covers(step)
                    )
                stop, timer_rang = result.flags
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
                if self._close_step(stop, save and not progress.nonfinite_streak):
                    return "stopped"
                save &= bool(progress.nonfinite_streak)
        return "finished"

    def _flags(self) -> list[bool]:
        minutes = self.config.checkpoint.every_minutes
        timer_rang = self.world.rank == 0 and minutes is not None and time.monotonic() - self._saved_at > 60 * minutes
        return [self.link.stop_requested, timer_rang]

    def _close_step(self, stop: bool, save: bool) -> bool:
        """Evaluate and save where due. Returns whether the run stops short of its end."""
        metrics = None
        if self._evaluation_is_due() and not stop:
            with self.meter.timing("evaluation"), self.average.applied():
                metrics = evaluate(self.task, self.engine, self.link, self.run_folder, self.progress.step)
            save |= self._is_best(metrics) and self.task._saves_best
            stop = metrics is None
            self.meter.report(metrics)
        if save or stop or self.progress.step == self.arguments.steps:
            self.link.mark("saving", slow=True)
            with self.meter.timing("checkpoints"):
                self._save(metrics)
            if self.world.rank == 0:
                self.link.send("snapshot", step=self.progress.step, held_s=self.meter.last_span_s)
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

    def _save(self, metrics: dict[str, float] | None) -> None:
        step = self.progress.step
        facts = {"progress": self.progress.model_dump(), "metrics": metrics} if self.world.rank == 0 else None
        shard = checkpoint_folder(self.run_folder, step) / f"rank{self.world.rank:05d}-{self.arguments.tag}.safetensors"
        # The driver commits, once it has every rank's report and so every metric up to this step.
        self.writer.save(
            self.engine.pieces() + self.average.pieces, shard, partial(self.link.send, "shard", step=step, facts=facts)
        )
        if not self.config.checkpoint.background:
            self.writer.wait()
        self._saved_at = time.monotonic()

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
