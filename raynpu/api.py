"""The functions behind both the Python interface and the command line."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from raynpu.accelerators.kinds import without_torch_npu
from raynpu.cluster import external
from raynpu.cluster.fleet import open_fleet
from raynpu.config.layers import Layer
from raynpu.config.loading import load_config
from raynpu.config.schema import Config
from raynpu.driver.result import Result
from raynpu.tasks import section_types


def train(config: Layer, *overrides: Layer) -> Result:
    """Train, or resume the run of that name.

    Each argument is a YAML file, a dict, a config object or a "key=value" string, merged as on the command line.
    Raises `InputError`, `RunFailed` or `Interrupted`. Under torchrun or Slurm, ranks other than 0 exit when it ends.
    """
    return run_training([config, *overrides])


def run_training(layers: list[Layer], defaults: Iterable[Layer] = ()) -> Result:
    started, defaults = time.monotonic(), list(defaults)
    common = load_config(layers, defaults=defaults)
    if common.run.name is None:
        name = f"{common.task.rpartition(':')[2].lower()}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        layers = [*layers, f"run.name={name}"]
        common = load_config(layers, defaults=defaults)
    external.follow_unless_first(common)
    # A local fleet starts its own imports now, beside the driver's.
    with open_fleet(common) as fleet, driver_imports(common):
        from raynpu.driver.job import run_job

        return run_job(load_config(layers, section_types, defaults), fleet, started)


def driver_imports(config: Config[Any, Any]) -> AbstractContextManager[None]:
    """A local run's driver is on the devices' node, and may share its process with a rank."""
    is_beside_devices = config.cluster.launcher == "local" and config.cluster.device != "cpu"
    return nullcontext() if is_beside_devices else without_torch_npu()
