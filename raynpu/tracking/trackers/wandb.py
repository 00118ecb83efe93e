"""The Weights & Biases tracker. It runs in a `TrackerProcess`, so it may change environment variables."""

import os
from typing import Any

from raynpu.tracking.trackers.base import DEFAULT_PROJECT, TrackedRun, Tracker

_DEFAULTS = {
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_CONSOLE": "off",
    "WANDB_QUIET": "true",
    # These would describe the tracker's process, not the ranks.
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_SAVE_REQUIREMENTS": "false",
    "WANDB_DISABLE_CODE": "true",
}
# 255 is what wandb itself reports after Ctrl-C.
_EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}


class Wandb(Tracker):
    # The arguments of `wandb.init`, listed so that the driver can refuse others without importing wandb.
    ARGUMENTS = (
        *("project", "entity", "name", "id", "group", "job_type", "tags", "notes", "config", "dir", "mode"),
        *("resume", "force", "save_code", "allow_val_change", "settings"),
    )

    def __init__(self, **arguments: Any) -> None:
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        # A service that the user's own wandb.init started has other settings, and may end first.
        os.environ.pop("WANDB_SERVICE", None)
        import wandb

        self._wandb: Any = wandb
        self._arguments = arguments

    def start(self, run: TrackedRun) -> None:
        project = self._wandb.setup().settings.project or DEFAULT_PROJECT
        defaults = {"project": project, "name": run.name, "id": run.id, "dir": run.folder, "resume": "allow"}
        config = run.config | self._arguments.get("config", {})
        self._run = self._wandb.init(**defaults | self._arguments | {"config": config})
        # wandb drops a record whose own step goes back, so the run's step is a metric, and the others' x axis.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log(metrics | {"step": step})

    def finish(self, status: str) -> None:
        self._run.summary["status"] = status
        self._run.finish(exit_code=_EXIT_CODES[status])
        self._wandb.teardown()
