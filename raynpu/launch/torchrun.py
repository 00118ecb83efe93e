"""Joins the ranks that torchrun or Slurm started. Rank 0 forks the driver, to which all ranks connect."""

from __future__ import annotations

import ipaddress
import itertools
import json
import multiprocessing
import os
import queue
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from multiprocessing.connection import Client, Connection, Listener
from typing import TYPE_CHECKING, Any, TypeVar

from raynpu.config.environment import scoped_environment
from raynpu.config.schema import Config
from raynpu.distributed.rank_info import RankInfo
from raynpu.errors import InputError, RaynpuError, RunFailed
from raynpu.launch.connected import ConnectedLauncher, serve_attempts
from raynpu.launch.launcher import Launcher
from raynpu.launch.local import local_devices, local_rank_info
from raynpu.launch.ray.address import will_embed
from raynpu.training.channel import DriverChannel, stop_signals

if TYPE_CHECKING:
    from torch.distributed import Store

T = TypeVar("T")
_jobs_in_this_process = itertools.count()


@dataclass(frozen=True)
class ExternalRank:
    """The place that torchrun or Slurm has given this process."""

    rank: int
    size: int
    local_rank: int


def launch() -> ExternalRank | None:
    """Returns this process's rank and world size, or None unless torchrun or Slurm started it."""
    for names in (("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")):
        values = [os.environ.get(name, "") for name in names]
        if all(value.isdigit() for value in values) and (int(values[1]) > 1 or "TORCHELASTIC_RUN_ID" in os.environ):
            return ExternalRank(*map(int, values))
    # Older Slurm releases name the step's size only as the job's.
    if "SLURM_STEP_NUM_TASKS" not in os.environ and "SLURM_LOCALID" in os.environ:
        size = int(os.environ.get("SLURM_NTASKS", 1))
        if size > 1 and ("SLURM_STEP_ID" in os.environ or "MASTER_ADDR" in os.environ):
            return ExternalRank(int(os.environ["SLURM_PROCID"]), size, int(os.environ["SLURM_LOCALID"]))
    return None


def is_external_rank(config: Config) -> bool:
    """Returns whether torchrun or Slurm started this process as one of the job's ranks."""
    launched = launch()
    if launched is None or config.cluster.launcher == "local":
        return launched is not None
    # `ray symmetric-run` under srun starts Ray on every node, and the job on the head alone.
    if launched.size == 1 or (not os.environ.get("RANK") and not will_embed(config.cluster)):
        return False
    raise InputError(f"This process is one of {launched.size} ranks of torchrun or Slurm. Set cluster.launcher=local.")


def run_rank(config: Config, work: Callable[[Launcher], T]) -> T:
    """Runs this process as a rank. Rank 0 returns the result of `work`, and the others exit with the job's status."""
    info, store = _join(config)
    if info.rank > 0:
        address, secret = json.loads(store.get("driver"))
        raise SystemExit(_serve_as_rank(info, tuple(address), bytes.fromhex(secret), lambda: None))
    secret = secrets.token_bytes(32)
    ours, theirs = multiprocessing.Pipe()
    with Listener((info.address, 0), authkey=secret, backlog=info.size) as listener, theirs:
        # A fork has all that the user's script has set up, as every rank does.
        arguments = config, listener, info.size, work, theirs
        driver = multiprocessing.get_context("fork").Process(target=_drive, args=arguments)
        driver.start()
        address = listener.address
    store.set("driver", json.dumps([address, secret.hex()]))

    def result() -> Any:
        try:
            value = ours.recv()
        except EOFError:
            value = RunFailed("The job's driver, which is a child of rank 0, has ended without a result.")
        driver.join()
        return value

    def say_why() -> None:
        print(f"Error: {result()}", file=sys.stderr, flush=True)

    _serve_as_rank(info, address, secret, say_why)
    if isinstance(value := result(), RaynpuError | OSError):
        raise value
    return value


def _drive(config: Config, listener: Listener, size: int, work: Callable[[Launcher], T], to_rank: Connection) -> None:
    """Runs `work` in the forked driver, and sends its result or its error to rank 0."""
    # OpenMP's threads do not survive a fork, and torch would wait for them.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    try:
        with _accept_ranks(config, listener, size) as launcher:
            result: object = work(launcher)
    except (RaynpuError, OSError) as error:
        result = error
    to_rank.send(result)


def _accept_ranks(config: Config, listener: Listener, size: int) -> Launcher:
    listener._listener._socket.settimeout(config.recovery.slow_phase_timeout_s)  # type: ignore[attr-defined]
    with listener:
        try:
            connections = [listener.accept() for _ in range(size)]
        except TimeoutError:
            raise RunFailed(f"Not all {size} ranks joined rank 0. The others' output says why.") from None
    infos = {connection: RankInfo(**json.loads(connection.recv_bytes())) for connection in connections}
    ranks = sorted(infos.values(), key=lambda info: info.rank)
    nodes = [info.node for info in ranks]
    order = list(dict.fromkeys(nodes))
    ranks = [replace(rank, local_size=nodes.count(rank.node), node_rank=order.index(rank.node)) for rank in ranks]
    return ConnectedLauncher(config, ranks, {connection: info.rank for connection, info in infos.items()})


def _serve_as_rank(
    info: RankInfo, address: str | tuple[str, int], secret: bytes, before_abrupt_exit: Callable[[], None]
) -> int:
    """Works as a rank until the job ends, and returns its status."""
    connection = Client(address, authkey=secret)
    connection.send_bytes(json.dumps(asdict(info)).encode())
    ended: queue.SimpleQueue[int] = queue.SimpleQueue()
    channel = DriverChannel(connection, on_exit=ended.put)
    earlier = {n: signal.signal(n, lambda *_: setattr(channel, "stop_requested", True)) for n in stop_signals()}
    rank = serve_attempts(channel)
    status = ended.get()
    # torchrun ends rank 0 as soon as another rank has exited, and rank 0 has yet to say why the job failed.
    if status == 0:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    rank.join(5)
    if rank.is_alive():
        # It is stuck in a collective, and would hold up the interpreter's exit.
        before_abrupt_exit()
        os._exit(status or 1)
    return status


def _join(config: Config) -> tuple[RankInfo, Store]:
    """Joins the other ranks in torch's rendezvous. Returns this rank's description and the shared store."""
    import torch.distributed as dist

    launched = launch()
    assert launched is not None
    if config.cluster.worker_range not in (None, (launched.size, launched.size)):
        raise InputError(f"cluster.workers={config.cluster.workers}, and the launcher started {launched.size} ranks.")
    master = {"MASTER_ADDR": os.environ.get("MASTER_ADDR") or _first_slurm_node()}
    master["MASTER_PORT"] = os.environ.get("MASTER_PORT") or str(20000 + int(os.environ.get("SLURM_JOB_ID", 0)) % 10000)
    with scoped_environment(master):
        timeout = timedelta(seconds=config.recovery.slow_phase_timeout_s)
        store, _, _ = next(dist.rendezvous("env://", launched.rank, launched.size, timeout=timeout))
    # torchrun's store outlives its restarts.
    prefix = f"raynpu/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_jobs_in_this_process)}"
    device, count = local_devices(config)
    # Slurm can show each task only its own device.
    index = 0 if device != "cpu" and count == 1 and "SLURM_LOCALID" in os.environ else launched.local_rank
    store = dist.PrefixStore(prefix, store)
    address = _own_address(store, launched, master["MASTER_ADDR"])
    return local_rank_info(device, index, 1, rank=launched.rank, size=launched.size, address=address), store


def _own_address(store: Store, launched: ExternalRank, master: str) -> str:
    """Returns the address at which the other nodes reach this one."""
    address, master_address = _route_to(master)
    store.set(f"master/{launched.rank}", master_address)
    if not ipaddress.ip_address(address).is_loopback:
        return address
    # The master's own name may map to 127.0.1.1 there, as on Debian. The other nodes know its real address.
    seen = (store.get(f"master/{rank}").decode() for rank in reversed(range(launched.size)))
    return next((other for other in seen if not ipaddress.ip_address(other).is_loopback), address)


def _first_slurm_node() -> str:
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST")
    if not nodes:
        raise InputError("RANK and WORLD_SIZE are set, and MASTER_ADDR is not.")
    if "[" not in nodes:
        return nodes.split(",")[0]
    return subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0]


def _route_to(host: str) -> tuple[str, str]:
    """Returns this node's address on the route to `host`, and the host's address."""
    # Connecting a datagram socket picks a route and sends nothing.
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return str(probe.getsockname()[0]), str(probe.getpeername()[0])
