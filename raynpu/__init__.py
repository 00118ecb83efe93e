"""Training on Huawei Ascend NPUs, GPUs and CPUs, with Ray Train, DDP or DeepSpeed, and MLflow.

The names in `__all__` are the public interface. The submodules are not.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from raynpu.errors import InputError, Interrupted, RunFailed

if TYPE_CHECKING:
    from raynpu.api import attach, evaluate, submit, sweep, train
    from raynpu.driver.result import Result
    from raynpu.tasks.base import Task
    from raynpu.tracking.trackers.base import Tracker

__all__ = [
    "InputError",
    "Interrupted",
    "Result",
    "RunFailed",
    "Task",
    "Tracker",
    "attach",
    "evaluate",
    "submit",
    "sweep",
    "train",
]
_HOMES = {
    **dict.fromkeys(["train", "evaluate", "submit", "attach", "sweep"], "raynpu.api"),
    "Result": "raynpu.driver.result",
    "Task": "raynpu.tasks.base",
    "Tracker": "raynpu.tracking.trackers.base",
}

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
# torch then asks for huge pages for large tensors in host memory, which spares most of their page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command line starts without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'raynpu' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
