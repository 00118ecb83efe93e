"""`cluster.launcher=local`: ranks on this machine, without Ray."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from raynpu.accelerators.kinds import KINDS
from raynpu.cluster.in_process import InProcessLauncher
from raynpu.cluster.launcher import Launcher, usable_cores
from raynpu.cluster.placement import WorkerPlacement
from raynpu.cluster.pool import PoolLauncher
from raynpu.cluster.spawner import RankSpawner
from raynpu.config.schema import Config
from raynpu.distributed.rank_info import RankInfo
from raynpu.errors import InputError
from raynpu.training.imports import node_modules
from raynpu.training.messages import Preload, encode

if TYPE_CHECKING:
    from raynpu.accelerators.base import Accelerator


def local_launcher(config: Config[Any, Any]) -> Launcher:
    device, count = local_devices(config)
    wanted = config.cluster.worker_range
    workers = wanted[0] if wanted else config.useful_workers(count)
    if device != "cpu" and workers > count:
        raise InputError(f"The job needs {workers} {KINDS[device].resource}s, and this machine has {count}.")
    if workers == 1:
        return InProcessLauncher(config, [local_rank_info(device, 0, 1)])
    return SpawnedLauncher(config, device, workers if device == "cpu" else count)


class SpawnedLauncher(PoolLauncher):
    """Starts the node process at once, so that its imports run in parallel with the driver's."""

    def __init__(self, config: Config[Any, Any], device: str, devices: int) -> None:
        self._prestarted = [start_spawner(config, device)]
        super().__init__(config, device, local_pool(device, devices), self._spawner)

    def close(self, status: int) -> None:
        super().close(status)
        while self._prestarted:
            self._prestarted.pop().close()

    def _spawner(self, node: str) -> RankSpawner:
        return self._prestarted.pop() if self._prestarted else start_spawner(self.config, self._device)


def start_spawner(config: Config[Any, Any], device: str) -> RankSpawner:
    spawner = RankSpawner(device, dict(os.environ))
    spawner.send(encode(Preload(device=device, modules=node_modules(config, device))))
    return spawner


def local_devices(config: Config[Any, Any]) -> tuple[str, int]:
    """The kind of device to use on this machine, and how many it has."""
    named = config.cluster.device
    if named == "cpu":
        return "cpu", 1
    try:
        from raynpu.accelerators.choice import accelerator_class
    except (ImportError, RuntimeError) as error:
        raise InputError(f"torch does not import: {error}\n`raynpu doctor` says what to fix.") from None
    if named != "auto":
        if not (count := accelerator_class(named).count()):
            variable = KINDS[named].visible_devices or ""
            mask = f" with {variable}={os.environ[variable]}" if variable in os.environ else ""
            raise InputError(f"cluster.device={named}, and torch finds none{mask}. `raynpu doctor` says why.")
        return named, count
    for kind in KINDS:
        with suppress(InputError):
            if count := accelerator_class(kind).count():
                break
    return kind, count


def local_accelerator(config: Config[Any, Any]) -> Accelerator:
    """This machine's first device, for work that needs no ranks."""
    from raynpu.accelerators.choice import accelerator_class

    return accelerator_class(local_devices(config)[0])(0, config.npu)


def local_pool(device: str, devices: int) -> list[WorkerPlacement]:
    node, cores = socket.gethostname(), usable_cores()
    return [WorkerPlacement(node, "127.0.0.1", cores, _device_id(device, index)) for index in range(devices)]


def local_rank_info(device: str, index: int, count: int, **placement: Any) -> RankInfo:
    defaults: dict[str, Any] = {
        "rank": index,
        "size": count,
        "node": socket.gethostname(),
        "node_rank": 0,
        "address": "127.0.0.1",
    }
    return RankInfo(
        local_rank=index,
        local_size=count,
        device=device,
        cores=usable_cores(),
        device_id=_device_id(device, index),
        **defaults | placement,
    )


def _device_id(device: str, index: int) -> str | None:
    if device == "cpu":
        return None
    mask = os.environ.get(KINDS[device].visible_devices or "", "").split(",")
    return mask[index].strip() if index < len(mask) and mask[0] else str(index)
