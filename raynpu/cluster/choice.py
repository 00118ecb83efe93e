"""Which launcher a config, and the way that this process was started, call for."""

from typing import Any

from raynpu.cluster import external
from raynpu.cluster.launcher import Launcher
from raynpu.cluster.local import local_launcher
from raynpu.cluster.ray.launcher import RayLauncher
from raynpu.config.schema import Config
from raynpu.snapshots.segments import clear_abandoned


def open_launcher(config: Config[Any, Any]) -> Launcher:
    clear_abandoned()
    if config.cluster.launcher == "ray":
        return RayLauncher(config)
    return external.ExternalLauncher(config) if external.launch() else local_launcher(config)
