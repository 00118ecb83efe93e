"""Measures the steps, and reports them to the driver."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from raynpu.checkpoint.manifest import Progress
from raynpu.data.batch_layout import BatchLayout
from raynpu.engines.base import Engine
from raynpu.tasks.base import METRICS
from raynpu.training.channel import DriverChannel
from raynpu.training.job import TrainArguments
from raynpu.training.messages import Pace, Stepped
from raynpu.training.step import StepResult

_PROGRESS_EVERY_S = 0.25


class Meter:
    """Times a rank's work and computes the step metrics. Only rank 0 reports them."""

    def __init__(self, channel: DriverChannel, engine: Engine, arguments: TrainArguments, progress: Progress) -> None:
        self._channel = channel
        self._world = engine.world
        self._arguments = arguments
        self._progress = progress
        self._config = engine.options.config
        self._precision = engine.options.precision
        self.set_phase(0, engine.options.layout)
        # Seconds by activity in this attempt, and the same since the last record.
        self._spent: dict[str, float] = dict.fromkeys(("steps", "evaluation", "checkpoints", "verifying"), 0.0)
        self._window: defaultdict[str, float] = defaultdict(float)
        self._busy_s = 0.0
        self._reported_at = 0.0
        self._last_spans: dict[str, float] = {}
        self._loss: float | None = None

    def set_phase(self, index: int, layout: BatchLayout) -> None:
        """Sets the samples, tokens and FLOPs that a step counts for, from that entry of the run's phases."""
        self._own_samples = max(sum(map(len, layout.slots(self._world.dp_rank))), 1)
        tokens, flops = self._arguments.sample_costs[index]
        samples = layout.batch_size
        self._work = {
            "steps": 1,
            "samples": samples,
            "tokens": samples * (tokens or 0),
            "flops": samples * (flops or 0),
        }

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._last_spans[activity] = time.perf_counter() - started
        self._spent[activity] += self._last_spans[activity]

    def record(self, result: StepResult, rate: float, loss_scale: float) -> dict[str, float]:
        """Records the step that was just timed. Returns those of its metrics that are the same on every rank."""
        progress = self._progress
        step_s = self._last_spans["steps"]
        progress.step_seconds += step_s
        self._loss = result.loss
        self._busy_s += result.busy_s
        self._channel.pace = Pace(
            step=progress.step,
            last_step_s=step_s,
            stepping_s=self._spent["steps"],
            busy_s=self._busy_s,
            samples=self._own_samples,
        )
        for name, amount in (self._work | {"seconds": step_s, "data_wait": result.data_wait_s}).items():
            self._window[name] += amount
        applied = result.grad_norm is not None and math.isfinite(result.grad_norm)
        metrics = _known(
            {
                "train/loss": result.loss,
                **{_name_of(term): value for term, value in result.loss_terms.items()},
                **result.expert_metrics,
                "train/lr": rate,
                "train/grad_norm": result.grad_norm,
                "train/skipped": None if applied else 1,
                "train/loss_scale": loss_scale if self._precision == "fp16" else None,
            }
        )
        if self._world.rank != 0:
            return metrics
        if progress.step in (1, self._arguments.steps) or progress.step % self._config.log.every == 0 or not applied:
            self.report(metrics | _known(self._performance()))
            self._window.clear()
        elif time.monotonic() - self._reported_at > _PROGRESS_EVERY_S:
            self.report()
        else:
            # Should the next step hang, the driver still hears of this one.
            self._channel.send_later(self._stepped({}))
        return metrics

    def report_last_step(self, metrics: dict[str, float]) -> None:
        """Logs the final step of a run that a callback has stopped between two logged steps."""
        if self._world.rank == 0 and self._window:
            own = {name: value for name, value in metrics.items() if name.startswith("train/")}
            self.report(own | _known(self._performance()))
            self._window.clear()

    def report(self, metrics: dict[str, float] | None = None) -> None:
        """Sends the current progress to the driver, with any metrics to log."""
        if self._world.rank == 0:
            self._channel.send(self._stepped(metrics or {}))
            self._reported_at = time.monotonic()

    def _stepped(self, metrics: dict[str, float]) -> Stepped:
        progress = self._progress
        return Stepped(
            step=progress.step,
            time=time.time(),
            metrics=metrics,
            loss=self._loss,
            gradient_is_finite=not progress.nonfinite_streak,
            kept_s=progress.step_seconds,
            spent=self._spent,
        )

    def _performance(self) -> dict[str, float | None]:
        """Returns the `perf/` metrics, averaged over the steps since the last logged one."""
        window = self._window
        accelerator = self._world.accelerator
        peak = self._config.cluster.peak_tflops or accelerator.known_peak_tflops(self._precision)
        flops = window["flops"] / window["seconds"]
        return {
            "perf/samples_per_s": window["samples"] / window["seconds"],
            "perf/tokens_per_s": window["tokens"] / window["seconds"] or None,
            "perf/step_s": window["seconds"] / window["steps"],
            "perf/data_wait_s": window["data_wait"] / window["steps"],
            "perf/peak_memory_mb": accelerator.peak_memory_mb(),
            "perf/mfu": flops / (peak * 1e12 * self._world.size) if flops and peak else None,
        }


def _name_of(term: str) -> str:
    return f"train/{term.removeprefix(METRICS)}" if term.startswith(METRICS) else f"train/loss/{term}"


def _known(metrics: dict[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if value is not None}
