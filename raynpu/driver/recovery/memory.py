"""Lets a run go on after a device has run out of memory, with settings that take less and give the same results.

Such a failure bypasses `policy`: it blames no device, and does not count against `recovery.max_failures`.
"""

from __future__ import annotations

import json
import time
from contextlib import suppress

from raynpu.config.layers import Tree
from raynpu.config.schema import Config
from raynpu.config.settings import setting, with_settings
from raynpu.config.text import parse_yaml
from raynpu.distributed.rank_info import RankInfo
from raynpu.driver.plan import Plan
from raynpu.driver.recorder import Recorder
from raynpu.driver.recovery.attempt import Attempt
from raynpu.driver.recovery.failure import Failure
from raynpu.driver.recovery.memory_options import (
    EVAL_MICRO_BATCH,
    MICRO_BATCH,
    RECOMPUTING,
    TrainingOptions,
    smaller_evaluation,
)
from raynpu.errors import InputError
from raynpu.launch.launcher import Launcher
from raynpu.redaction import redact_all

_BUSY_PAUSE_S = 2


class MemoryRecovery:
    """Decides what a job changes each time that a device is out of memory, and records it."""

    def __init__(self, plan: Plan, launcher: Launcher, recorder: Recorder) -> None:
        self._plan = plan
        self._launcher = launcher
        self._recorder = recorder
        # The step after which the next attempt saves, so that a further try need not take the earlier ones again.
        self.save_at: int | None = None
        # The step of the last failure, and the values that the keys had before its first occurrence.
        self._step = -1
        self._earlier_values: Tree = {}
        self._retried_step = -1
        # When ranks that had built the model last ended for lack of memory.
        self._ended_at: float | None = None
        self._continue_first_job()

    def recover(self, failure: Failure, ranks: list[RankInfo]) -> str | None:
        """Prepares the next attempt and returns None, or else returns why the job must end."""
        if failure.step > self._step:
            self._step = failure.step
            self._earlier_values = {}
        options = TrainingOptions(
            self._plan, failure.step, len(ranks), ranks[0].device, failure.device_mb, failure.room_mb
        )
        if changes := self._next_change(failure, options):
            self._change(failure, changes)
        elif not self._retries_unchanged(failure):
            return self._give_up(failure, options)
        if failure.short_of_memory_in != "set-up":
            self._ended_at = time.monotonic()
        if not self._launcher.restarts and failure.step > 1:
            self.save_at = failure.step - 1
        if self._launcher.release_ranks():
            return None
        return (
            "Some ranks still wait for the one that ran out of memory, and only their launcher can end them. "
            "Start the same job again, as `torchrun --max-restarts` does: the run keeps its new settings."
        )

    def _next_change(self, failure: Failure, options: TrainingOptions) -> Tree:
        if failure.short_of_memory_in == "step":
            return options.next_change(self._is_free)
        if failure.short_of_memory_in == "evaluation" and self._is_free(EVAL_MICRO_BATCH):
            return smaller_evaluation(self._plan.config, options.workers)
        return {}

    def _change(self, failure: Failure, changes: Tree) -> None:
        self._earlier_values = {key: setting(self._plan.config, key) for key in changes} | self._earlier_values
        during = "the evaluation at step" if failure.short_of_memory_in == "evaluation" else "step"
        text = f"Worker {failure.rank} is out of memory in {during} {failure.step}. Going on with {_listed(changes)}."
        self._recorder.warn("out_of_memory", text, step=failure.step, changed=changes)
        self._recorder.change_settings(changes)

    def _retries_unchanged(self, failure: Failure) -> bool:
        """Returns whether the same settings deserve another attempt, and records it if so."""
        waited_s = float("inf") if self._ended_at is None else time.monotonic() - self._ended_at
        if failure.short_of_memory_in == "set-up" and waited_s < self._plan.config.recovery.device_timeout_s:
            # The model has fitted before.
            self._recorder.note("waiting", "A process that has ended still holds a device's memory.")
            time.sleep(_BUSY_PAUSE_S)
            return True
        if failure.repeats or self._earlier_values or failure.step <= self._retried_step:
            return False
        self._retried_step = failure.step
        text = f"Restarting the workers: {failure.rank} is out of memory, which earlier steps may have fragmented."
        self._recorder.note("restarting", text, step=failure.step)
        return True

    def _give_up(self, failure: Failure, options: TrainingOptions) -> str:
        """Takes back the changes that have not helped, and returns what the user can do."""
        failed = self._plan.config
        lines = []
        if self._earlier_values:
            lines.append(
                f"It does not fit with {_listed({key: setting(failed, key) for key in self._earlier_values})}."
            )
            self._recorder.change_settings(self._earlier_values)
        keys = {"step": [MICRO_BATCH, RECOMPUTING], "evaluation": [EVAL_MICRO_BATCH]}
        if kept := [key for key in keys.get(str(failure.short_of_memory_in), []) if not self._is_free(key)]:
            lines.append(f"The run keeps what you have set: {_listed({key: setting(failed, key) for key in kept})}.")
        if failure.short_of_memory_in == "step" and options.micro_batch_effect:
            lines.append(f"Another {MICRO_BATCH} would change the results, since {options.micro_batch_effect}.")
        return "\n".join([*lines, options.advice(failed)])

    def _is_free(self, key: str) -> bool:
        """Returns whether the key's value is its default or one that a job has chosen, and so is not the user's."""
        value = setting(self._plan.config, key)
        if key == MICRO_BATCH and self._plan.deepspeed and self._plan.deepspeed.accumulation():
            return False
        if value is None:
            return True
        # A stored config holds every key, so only the events tell who has set one. They include this job's.
        is_given = False
        chosen: list[object] = [False]
        for event in self._recorder.run.events_named("job_started", "out_of_memory"):
            if event["event"] == "job_started":
                is_given = key in event.get("given_keys", ()) or (is_given and event.get("from_stored_config", True))
            elif key in event["changed"]:
                is_given = False
                chosen.append(event["changed"][key])
        return not is_given and value in chosen

    def _continue_first_job(self) -> None:
        """Takes over the changes of an equal job that ended before the first checkpoint, whose config is not loaded."""
        run = self._recorder.run
        config = self._plan.config
        changes = {key: value for event in run.events_named("out_of_memory") for key, value in event["changed"].items()}
        changes = {key: value for key, value in changes.items() if key not in config.given.keys}
        if changes:
            with suppress(OSError, ValueError, InputError):
                stored = parse_yaml((run.location / "config.yaml").read().decode(), "config.yaml")
                if stored == redact_all(with_settings(config, changes).plain()):
                    self._plan.change_settings(changes)


def evaluation_job_change(config: Config, attempt: Attempt) -> Tree:
    """Returns the setting with which a job that only evaluates goes on after this attempt, if it ran out of memory."""
    failure = attempt.failure
    if failure is None or failure.short_of_memory_in != "evaluation" or EVAL_MICRO_BATCH in config.given.keys:
        return {}
    return smaller_evaluation(config, len(attempt.ranks))


def _listed(settings: Tree) -> str:
    return " ".join(f"{key}={json.dumps(value)}" for key, value in settings.items())
