"""Chooses the launcher from the config, and from how this process was started."""

from collections.abc import Callable
from typing import TypeVar

from raynpu.checkpoint.snapshots.segments import clear_abandoned
from raynpu.config.schema import Config
from raynpu.launch import torchrun
from raynpu.launch.launcher import Launcher
from raynpu.launch.local import local_launcher
from raynpu.training.channel import raise_open_file_limit

T = TypeVar("T")


def run_as_driver(config: Config, work: Callable[[Launcher], T]) -> T:
    """Opens the job's launcher, and returns `work(launcher)`.

    Under torchrun or Slurm, only rank 0 returns. The other ranks exit when the job ends.
    """
    raise_open_file_limit()
    clear_abandoned()
    if torchrun.is_external_rank(config):
        return torchrun.run_rank(config, work)
    with open_launcher(config) as launcher:
        return work(launcher)


def open_launcher(config: Config) -> Launcher:
    if config.cluster.launcher == "local":
        return local_launcher(config)
    from raynpu.launch.ray.launcher import RayLauncher

    return RayLauncher(config)
