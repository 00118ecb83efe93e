"""A Ray Train backend that gives a user's own `TorchTrainer` its NPUs and an `hccl` group.

Ray loads the config in the controller, which may have no CANN, and in each worker before its variables are set. So it
is no `TorchConfig`, and torch is imported only in the training thread.
"""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig

from raynpu.accelerators.npu import environment, smi
from raynpu.accelerators.npu.ports import PortClaim
from raynpu.distributed.rank_info import RankInfo
from raynpu.errors import InputError
from raynpu.launch.placement import WorkerPlacement, rank_infos
from raynpu.launch.ray.variables import forwarded_environment, rank_environment

_BUSY_TIMEOUT_S = 60


class HcclConfig(BackendConfig):
    """The `torch_config` of a `TorchTrainer` whose workers have `resources_per_worker={"NPU": 1}`."""

    backend = "hccl"

    def __init__(self) -> None:
        self.forwarded = forwarded_environment()

    @property
    def backend_cls(self) -> type[Backend]:
        return HcclBackend

    @property
    def train_func_context(self) -> Callable[[], AbstractContextManager[None]]:
        return _in_hccl_group


class HcclBackend(Backend):
    """Sets each worker's visible devices, ranks and HCCL variables before the training function starts."""

    def on_start(self, worker_group: Any, config: HcclConfig) -> None:
        if (resources := worker_group.get_resources_per_worker()).get("NPU") != 1:
            raise InputError(
                f"HcclConfig needs one NPU for each worker, and each has {resources}. "
                'Pass ScalingConfig(resources_per_worker={"NPU": 1}).'
            )
        workers: list[WorkerPlacement] = worker_group.execute(_placement)
        infos = {info.place: info for info in rank_infos(workers, "npu")}
        block = _claim_ports(worker_group, workers)
        master = worker_group.execute_single(0, _master_variables)
        ray.get(
            [
                worker_group.execute_single_async(rank, _set_variables, rank, infos[own.place], master, block, config)
                for rank, own in enumerate(workers)
            ]
        )


def _claim_ports(worker_group: Any, workers: list[WorkerPlacement]) -> int:
    """Claims the same block of HCCL's ports on every address of the job, and returns its number."""
    claimants = {worker.address: rank for rank, worker in enumerate(workers)}.values()
    blocks = [0]
    while True:
        blocks = ray.get([worker_group.execute_single_async(rank, _take_block, max(blocks)) for rank in claimants])
        if min(blocks) == max(blocks):
            return blocks[0]


# The rest runs in the workers.


def _placement() -> WorkerPlacement:
    context = ray.get_runtime_context()
    (device_id,) = context.get_accelerator_ids()["NPU"]
    return WorkerPlacement(context.get_node_id(), ray.util.get_node_ip_address(), os.cpu_count() or 1, device_id)


@cache
def _port_claim() -> PortClaim:
    return PortClaim(ray.util.get_node_ip_address())


def _take_block(least: int) -> int:
    return _port_claim().take(least)


@cache
def _master_socket() -> socket.socket:
    """Opens rank 0's socket for the rendezvous, on the node's address. Torch's own would listen on every interface."""
    address = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family, backlog=4096)


def _master_variables() -> dict[str, str]:
    address, port = _master_socket().getsockname()[:2]
    return {"MASTER_ADDR": address, "MASTER_PORT": str(port)}


def _set_variables(rank: int, info: RankInfo, master: dict[str, str], port_block: int, config: HcclConfig) -> None:
    of_runtime_env = ray.get_runtime_context().runtime_env.get("env_vars", {})
    forwarded = {name: value for name, value in config.forwarded.items() if name not in of_runtime_env}
    os.environ |= rank_environment(dict(os.environ), forwarded) | info.environment | master
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(info.size),
        LOCAL_RANK=str(info.local_rank),
        LOCAL_WORLD_SIZE=str(info.local_size),
        NODE_RANK=str(info.node_rank),
        ACCELERATE_TORCH_DEVICE=f"npu:{info.local_rank}",
    )
    chip = None
    with suppress(smi.SmiError):
        chip = {str(each.logical_id): each.name for each in smi.query_chips()}.get(str(info.device_id))
    if interface := environment.interface_of(info.address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ |= environment.runtime_defaults(os.environ, chip_name=chip)
    has_table = "RANK_TABLE_FILE" in os.environ
    os.environ |= environment.hccl_defaults(
        os.environ, rank_table=has_table, interface=interface, port_block=port_block, chip_name=chip
    )


@contextmanager
def _in_hccl_group() -> Iterator[None]:
    """Binds the device and joins the `hccl` group, before the user's training function.

    This runs in the user's thread, since a device is bound to a thread, and Ray Train retries only what fails there.
    """
    import torch.distributed as dist

    _bind_device()
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    timeout = timedelta(seconds=environment.group_timeout_s(os.environ))
    address = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    listener = _master_socket().detach() if rank == 0 else None
    store = dist.TCPStore(address, port, size, is_master=rank == 0, timeout=timeout, master_listen_fd=listener)
    dist.init_process_group("hccl", store=store, rank=rank, world_size=size, timeout=timeout)
    yield


def _bind_device() -> None:
    import ray.train.torch
    import torch

    from raynpu.training.failures import is_busy

    device = ray.train.torch.get_device()
    npu = torch.get_device_module(device)
    mask = os.environ["ASCEND_RT_VISIBLE_DEVICES"]
    if npu.device_count() != len(mask.split(",")):
        raise InputError(
            f"torch_npu sees {npu.device_count()} of the devices {mask}. Either a chip is missing, or they were "
            "counted before HcclConfig shared them: keep train_loop_config and setup hooks from importing a model."
        )
    # A killed worker's chip stays taken for some seconds.
    deadline = time.monotonic() + _BUSY_TIMEOUT_S
    while True:
        try:
            npu.set_device(device)
            return
        except RuntimeError as error:
            if not is_busy(error) or time.monotonic() > deadline:
                raise
        time.sleep(1)
