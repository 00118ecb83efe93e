"""The SwanLab tracker. It runs in a `TrackerProcess`, so it may change environment variables."""

import os
from typing import Any

from raynpu.tracking.trackers.base import DEFAULT_PROJECT, TrackedRun, Tracker

_DEFAULTS = {
    "SWANLAB_INTERACTIVE": "false",
    "SWANLAB_TERMINAL_PROXY_TYPE": "none",
    # SwanLab would otherwise wrap the command that it prints at 80 columns.
    "COLUMNS": "1000",
    # These would describe the tracker's process, not the ranks.
    **{f"SWANLAB_PROBE_{name}": "false" for name in ("HARDWARE", "MONITOR", "RUNTIME", "REQUIREMENTS")},
}
_STATES = {"finished": "success", "failed": "crashed", "interrupted": "aborted"}


class SwanLab(Tracker):
    # The arguments of `swanlab.init`, which would silently ignore any other.
    ARGUMENTS = (
        *("project", "workspace", "public", "name", "id", "group", "job_type", "tags", "description", "color"),
        *("config", "log_dir", "mode", "on_online_error", "resume", "settings"),
    )

    def __init__(self, **arguments: Any) -> None:
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        import swanlab

        self._swanlab = swanlab
        self._arguments = arguments

    def start(self, run: TrackedRun) -> None:
        settings = self._swanlab.Settings(**self._arguments.get("settings", {}))
        project = settings.project.name or DEFAULT_PROJECT
        folder = str(run.folder / "swanlab")
        defaults = {"project": project, "name": run.name, "id": run.id, "log_dir": folder, "resume": "allow"}
        config = run.config | self._arguments.get("config", {})
        self._run = self._swanlab.init(**defaults | self._arguments | {"config": config, "settings": settings})

    def log(self, step: int, metrics: dict[str, float]) -> None:
        # SwanLab keeps a metric's first value at each step, so a record that comes again does no harm.
        self._run.log(metrics, step=step)

    def finish(self, status: str) -> None:
        self._run.finish(_STATES[status], error="See result.json in the run folder." if status == "failed" else None)
