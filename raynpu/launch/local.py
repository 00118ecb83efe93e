"""The launcher for `cluster.launcher=local`, which runs the ranks on this machine, without Ray."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raynpu.accelerators.kinds import KINDS
from raynpu.checkpoint.snapshots.segments import SegmentFolder, new_folder_name
from raynpu.config.schema import Config
from raynpu.distributed.rank_info import Place, RankInfo
from raynpu.errors import InputError
from raynpu.launch.bad_devices import BadDevices
from raynpu.launch.connected import InProcessLauncher
from raynpu.launch.launcher import Launcher, SnapshotHolder, read_pipes, usable_cores
from raynpu.launch.placement import WorkerPlacement, rank_infos
from raynpu.launch.rank_process import RankProcess, dump_stacks
from raynpu.training.job import Job
from raynpu.training.messages import Exited, Message, Report, Start, encode

if TYPE_CHECKING:
    from raynpu.accelerators.base import Accelerator

_SERVE = "import sys; sys.path.append(sys.argv[1]); from raynpu.launch.local_rank import serve; serve({}, {})"


def local_launcher(config: Config) -> Launcher:
    """Returns a launcher that runs a single rank as a thread, or else the ranks as child processes."""
    device, count = local_devices(config)
    wanted = config.cluster.worker_range
    workers = wanted[0] if wanted else config.useful_workers(count)
    if device != "cpu" and workers > count:
        raise InputError(f"The job needs {workers} {KINDS[device].resource}s, and this machine has {count}.")
    first = local_rank_info(device, 0, 1)
    is_bad = device != "cpu" and any(place.covers(first.place) for place in BadDevices(config.run.storage).read())
    if workers == 1 and not is_bad:
        return InProcessLauncher(config, first)
    return LocalLauncher(config, device, local_pool(device, workers if device == "cpu" else count))


def start_rank(pipe: int, trace: int) -> subprocess.Popen[bytes]:
    """Starts a rank's process, which inherits the file descriptors of its pipe and its trace file."""
    command = [sys.executable, "-c", _SERVE.format(pipe, trace), str(Path(__file__).resolve().parents[2])]
    # In a session of its own, since Ctrl-C is for the driver, which then asks the ranks to save.
    return subprocess.Popen(command, pass_fds=[pipe, trace], stdin=subprocess.DEVNULL, stdout=2, start_new_session=True)


@dataclass
class _Child:
    attempt: str
    rank: int
    pipe: Connection
    popen: subprocess.Popen[bytes]
    process: RankProcess


class LocalLauncher(Launcher):
    """Runs each rank as a child process. The devices in `pool` that the run does not need are spares."""

    def __init__(
        self,
        config: Config,
        device: str,
        pool: list[WorkerPlacement],
        start: Callable[[int, int], subprocess.Popen[bytes]] = start_rank,
    ) -> None:
        super().__init__(config)
        self._device = device
        self._pool = pool
        self._start = start
        self._children: list[_Child] = []
        self._folder = SegmentFolder(new_folder_name())
        self._threads = ThreadPoolExecutor(4)
        self.holders[pool[0].node] = SnapshotHolder(
            self._folder.path.name, lambda method, *rest: self._threads.submit(getattr(self._folder, method), *rest)
        )
        self.bad_devices = None if device == "cpu" else BadDevices(config.run.storage)

    def place_ranks(self) -> list[RankInfo] | None:
        chosen = self._choose(self.excluded)
        return rank_infos(chosen, self._device) if chosen else None

    def can_do_without(self, places: Collection[Place]) -> bool:
        return self._choose(places) is not None

    def start(self, attempt: str, job: Job, ranks: list[RankInfo]) -> None:
        self._folder.hold()
        for info in ranks:
            (ours, theirs), trace = Pipe(), tempfile.TemporaryFile()  # noqa: SIM115
            with theirs:
                popen = self._start(theirs.fileno(), trace.fileno())
            self._children.append(_Child(attempt, info.rank, ours, popen, RankProcess(popen.pid, popen.pid, trace)))
        # An order that is larger than a pipe holds waits for its reader, so all are started first.
        for child in self._children[-len(ranks) :]:
            _send(child, Start(attempt=attempt, job=job, ranks=[ranks[child.rank]]))

    def poll(self, timeout_s: float) -> list[Report]:
        pipes = [child.pipe for child in self._children if not child.pipe.closed]
        # A process whose pipe has closed is about to exit.
        reports, closed = read_pipes(pipes, timeout_s if len(pipes) == len(self._children) else min(timeout_s, 0.005))
        for pipe in closed:
            pipe.close()
        for child in list(self._children):
            if isinstance(change := child.process.check(), Exited):
                reports += [] if child.pipe.closed else read_pipes([child.pipe], 0)[0]
                change = change.model_copy(update={"code": self._reap(child)})
            if change:
                reports.append(Report(child.attempt, child.rank, change))
        return reports

    def send(self, order: Message) -> None:
        for child in self._children:
            _send(child, order)

    def kill(self) -> None:
        dump_stacks([child.process for child in self._children])
        for child in self._children:
            child.process.kill()

    def close(self, status: int) -> None:
        for child in list(self._children):
            child.process.kill()
            self._reap(child)
        self._threads.shutdown()
        self._folder.remove()

    def _reap(self, child: _Child) -> int | None:
        """Kills what is left of the child's process group. Returns its exit code, or None if it does not end."""
        self._children.remove(child)
        child.pipe.close()
        # Its data loader's workers would keep the device open.
        with suppress(OSError):
            os.killpg(child.popen.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            return child.popen.wait(5)
        return None

    def _choose(self, excluded: Collection[Place]) -> list[WorkerPlacement] | None:
        usable = [placed for placed in self._pool if not any(place.covers(placed.place) for place in excluded)]
        wanted = self.config.cluster.worker_range
        workers = wanted[0] if wanted else self.config.useful_workers(len(usable))
        return usable[:workers] if 0 < workers <= len(usable) else None


def _send(child: _Child, order: Message) -> None:
    with suppress(OSError):
        child.pipe.send_bytes(encode(order))


def local_devices(config: Config) -> tuple[str, int]:
    """Returns the kind of device to use on this machine, and how many of them it has."""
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


def local_accelerator(config: Config) -> Accelerator:
    """Opens this machine's first device, for work that needs no ranks."""
    from raynpu.accelerators.choice import accelerator_class

    return accelerator_class(local_devices(config)[0])(0, config.npu)


def local_pool(device: str, devices: int) -> list[WorkerPlacement]:
    """Returns a placement for each of this machine's first `devices` devices."""
    node = socket.gethostname()
    cores = usable_cores()
    return [WorkerPlacement(node, "127.0.0.1", cores, _device_id(device, index)) for index in range(devices)]


def local_rank_info(device: str, index: int, count: int, **placement: Any) -> RankInfo:
    """Describes local rank `index` of `count` on this machine. `placement` overrides its place in the whole job."""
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
    """Translates torch's device index into the machine's device id, through the visible-devices variable."""
    if device == "cpu":
        return None
    mask = os.environ.get(KINDS[device].visible_devices or "", "").split(",")
    return mask[index].strip() if index < len(mask) and mask[0] else str(index)
