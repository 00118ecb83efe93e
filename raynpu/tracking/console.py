"""Progress on standard error: a live bar on a terminal, a live curve in a notebook, and plain lines anywhere else."""

import os
import sys
from datetime import timedelta

from rich.console import Console as RichConsole
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.table import Column

from raynpu.redaction import redact
from raynpu.tracking.notebook import LiveView


class Console:
    """Prints a job's messages and progress, with secrets redacted from the messages."""

    def __init__(self) -> None:
        self._rich = RichConsole(stderr=True, markup=False, highlight=False, emoji=False)
        self._bar: tuple[Progress, TaskID] | None = None
        self._view: LiveView | None = None
        self._metrics: dict[str, float] = {}

    def say(self, text: str) -> None:
        try:
            if self._bar:
                self._rich.print(redact(text), soft_wrap=True)
            else:
                # A notebook highlights standard error as if it were an error.
                print(redact(text), file=sys.stdout if self._rich.is_jupyter else sys.stderr, flush=True)
        except OSError:
            _discard_stderr()

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}")

    def progress(self, step: int, last_step: int, loss: float | None, metrics: dict[str, float]) -> None:
        self._metrics |= metrics
        self.show(step, last_step, self._describe(step, last_step, loss), metrics, is_record="train/lr" in metrics)
        if scores := {name: value for name, value in metrics.items() if name.startswith(("val/", "test/"))}:
            self.say("\n".join(f"step {step}: {line}" for line in format_metrics(scores).splitlines()))

    def show(self, step: int, last_step: int, text: str, metrics: dict[str, float], is_record: bool) -> None:
        """Updates the live display. Without one, it prints `text` only if `is_record`, that is, for a logged step."""
        if self._rich.is_jupyter:
            if self._view is None:
                self._view = LiveView()
            self._view.update(step, last_step, text, metrics)
        elif self._rich.is_interactive:
            if self._bar is None:
                details = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=False))
                bar = Progress(BarColumn(16), details, console=self._rich, refresh_per_second=4, redirect_stdout=False)
                self._bar = bar, bar.add_task("", total=last_step)
                bar.start()
            self._bar[0].update(self._bar[1], completed=step, description=text)
        elif is_record:
            self.say(text)

    def close(self) -> None:
        if self._view:
            self._view.draw()
        if self._bar:
            try:
                self._bar[0].stop()
            except OSError:
                _discard_stderr()
            self._bar = None

    def _describe(self, step: int, last_step: int, loss: float | None) -> str:
        known = self._metrics
        parts = [f"step {step}/{last_step}", "loss -" if loss is None else f"loss {loss:.4f}"]
        if "perf/step_s" in known:
            unit = "tokens" if "perf/tokens_per_s" in known else "samples"
            rate = known[f"perf/{unit}_per_s"]
            parts += [
                f"{rate:,.{0 if rate > 100 else 1}f} {unit}/s",
                f"{timedelta(seconds=round((last_step - step) * known['perf/step_s']))} left",
                f"{known['perf/step_s'] * 1000:,.0f} ms/step (data {known['perf/data_wait_s'] * 1000:,.1f})",
                f"{known['perf/peak_memory_mb']:,.0f} MB",
            ]
        if "perf/mfu" in known:
            parts.append(f"MFU {known['perf/mfu']:.1%}")
        return "  ".join(parts)


def _discard_stderr() -> None:
    """Points standard error at /dev/null once a write to it has failed, so that the run can still save.

    Ctrl-C also ends a `tee` that reads it, and after SIGHUP the terminal is gone.
    """
    with open(os.devnull, "w") as devnull:
        os.dup2(devnull.fileno(), sys.stderr.fileno())


def format_metrics(metrics: dict[str, float]) -> str:
    """Returns a line for the main metrics, one for the corpora's losses, and one for each benchmark."""
    lines: dict[str, list[str]] = {"": []}
    for name, value in metrics.items():
        group = "/".join(name.split("/")[:2]) if name.count("/") > 1 else ""
        # A group with an accuracy is a benchmark. Groups with a value for each class or loss term are not shown.
        if group in ("", "val/loss", "test/loss", "val/rewards", "test/rewards") or f"{group}/accuracy" in metrics:
            lines.setdefault(group, []).append(f"{name} {value:,}" if isinstance(value, int) else f"{name} {value:.4f}")
    return "\n".join("  ".join(line) for line in lines.values() if line)


def format_left_out(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())
