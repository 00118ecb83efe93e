"""Chooses the launcher from the config, and from how this process was started."""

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
    if external.launch():
        return external.ExternalLauncher(config)
    return local_launcher(config)
