"""Runs one attempt in a rank: meets the other ranks, opens the device, runs the job, and reports how it ended."""

from __future__ import annotations

import gc
import importlib
import logging
import os
import socket
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from datetime import timedelta
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from raynpu.accelerators.npu import environment, installation, node_checks, smi
from raynpu.accelerators.npu.ports import PortClaim
from raynpu.checkpoint.snapshots.transfer import AskNode
from raynpu.config.arguments import without_secrets
from raynpu.config.environment import scoped_environment
from raynpu.config.schema import Config
from raynpu.data.remote import outage
from raynpu.distributed.rank_info import RankInfo
from raynpu.errors import InputError, Interrupted
from raynpu.training import failures
from raynpu.training.channel import DriverChannel, raise_open_file_limit
from raynpu.training.failures import DeviceFault
from raynpu.training.job import Job
from raynpu.training.messages import OPENING, Arrived, ClaimPorts, Done, Failed, Meet, PortsClaimed, Start, Started

if TYPE_CHECKING:
    from raynpu.accelerators.base import Accelerator
    from raynpu.distributed.world import World

_BUSY_RETRY_S = 0.25
_HCCL_TIMEOUT = "HCCL_EXEC_TIMEOUT"
# The longest timeout that first-generation chips accept.
_LONGEST_HCCL_TIMEOUT_S = 17340


def dedicate_process(device: str) -> None:
    """Prepares a process that will be one rank and nothing else, before it imports torch."""
    os.environ.update(TORCH_DEVICE_BACKEND_AUTOLOAD="0", DS_ACCELERATOR=device)
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
        sys.modules["torch_npu"] = None  # type: ignore[assignment]
    # The imports make a million long-lived objects, which the garbage collector would scan again and again.
    gc.set_threshold(100_000)


def run_attempt(channel: DriverChannel, order: Start, info: RankInfo, ask: AskNode | None = None) -> Done | Failed:
    """Calls the job's entry point, and sends and returns the final message. `ask` reaches other nodes' snapshots."""
    channel.begin(order.attempt, info.rank)
    ending: Done | Failed
    try:
        with outage.reporting_to(channel.outages), ExitStack() as cleanup:
            worker = Worker(channel, info, order.job, cleanup, ask)
            module, _, function = order.job.entry.partition(":")
            ending = Done(outcome=getattr(importlib.import_module(module), function)(worker))
    except BaseException as error:
        failed = failures.describe(error, channel.step, has_stepped=channel.pace is not None)
        failed = failures.with_shortage(failed, error, channel.phase, info.device)
        config: Config = Config.model_validate(order.job.config)
        ending = failed.model_copy(update={"text": without_secrets(failed.text, config)})
    channel.send(ending)
    channel.end()
    return ending


class Worker:
    """A rank's device, process groups and channel to the driver, for one attempt."""

    def __init__(
        self, channel: DriverChannel, info: RankInfo, job: Job, cleanup: ExitStack, ask_node: AskNode | None
    ) -> None:
        self.channel = channel
        self.info = info
        self.job = job
        self.cleanup = cleanup
        self.ask_node = ask_node
        raise_open_file_limit()
        cleanup.enter_context(scoped_environment({}))
        self.config = _configure_process(info, job)
        self._forward_warnings()
        # While one rank waits for its data, the others wait in a collective, which must not time out first.
        self._outage_s = outage.longest_wait_s(job.config.get("data", {}))
        self._listener = cleanup.enter_context(_listen(info.address)) if info.rank == 0 else None
        self._meeting = self._meet()
        if interface := environment.interface_of(info.address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if info.device == "npu":
            self._configure_hccl(interface)
        if self.config.engine.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            os.environ.setdefault("HCCL_DETERMINISTIC", "true")
        self.accelerator = self._open_accelerator()
        self._configure_torch()

    @cached_property
    def world(self) -> World:
        """The process groups, which start on first use.

        Prepare the data first: waiting here does not count against HCCL's timeouts.
        """
        import torch.distributed as dist

        from raynpu.distributed.world import World

        self.channel.mark("rendezvous", slow=True)
        timeout_s = self.config.recovery.slow_phase_timeout_s + self._outage_s + 60
        store = dist.TCPStore(
            self._meeting.address,
            self._meeting.port,
            self.info.size,
            is_master=self._listener is not None,
            timeout=timedelta(seconds=timeout_s),
            master_listen_fd=self._listener.detach() if self._listener else None,
        )
        if self.info.device == "npu":
            timeout_s = max(timeout_s, environment.group_timeout_s(os.environ))
        world = World(self.info, self.accelerator, store, timeout_s, self.config.engine)
        self.cleanup.push(lambda failed, *_: world.close(wait=not failed))
        self.channel.leftovers.callback(world.disconnect)
        self.channel.position = lambda: {
            "collectives": world.collectives_started(),
            "awaits_stage": world.awaits_stage(),
        }
        return world

    def announce(self, **facts: Any) -> None:
        """Tells the driver what this rank runs on. `facts` are further fields of `Started`."""
        accelerator = self.accelerator
        versions = node_checks.versions() if self.info.local_rank == 0 else None
        self.channel.send(
            Started(
                pid=os.getpid(),
                device=str(accelerator.device),
                backend=accelerator.backend,
                chip=accelerator.chip,
                versions=versions,
                **facts,
            )
        )

    def _meet(self) -> Meet:
        """Gets the rendezvous address through the driver, so that it is rank 0's wherever that rank runs."""
        chip = _chip_of(self.info)
        is_npu = self.info.device == "npu"
        logical_id = int(self.info.device_id or 0) if is_npu else 0
        self.channel.send(
            Arrived(
                port=self._listener.getsockname()[1] if self._listener else None,
                host_name=socket.gethostname(),
                physical_id=logical_id if chip is None or chip.physical_id is None else chip.physical_id,
                cann_log=environment.log_pattern(os.environ, os.getpid()) if is_npu else None,
            )
        )
        self.channel.mark("start-up", slow=True)
        claim = self.cleanup.enter_context(closing(PortClaim(self.info.address)))
        while isinstance(order := self.channel.next_order(), ClaimPorts):
            if self.info.rank in order.ranks:
                self.channel.send(PortsClaimed(block=claim.take(order.least)))
        if not isinstance(order, Meet):
            raise Interrupted("The job ended before the ranks met.")
        return order

    def _configure_hccl(self, interface: str | None) -> None:
        if self._meeting.rank_table:
            folder = self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="raynpu-"))
            # HCCL refuses a path with a symbolic link in it.
            os.environ["RANK_TABLE_FILE"] = path = os.path.join(os.path.realpath(folder), "rank_table.json")
            with open(path, "w") as file:
                file.write(self._meeting.rank_table)
        chip = _chip_of(self.info)
        defaults = environment.hccl_defaults(
            os.environ,
            rank_table="RANK_TABLE_FILE" in os.environ,
            interface=interface,
            port_block=self._meeting.port_block,
            chip_name=chip.name if chip else None,
        )
        os.environ |= defaults
        if self._outage_s:
            self._extend_hccl_timeout(is_default=_HCCL_TIMEOUT in defaults)

    def _extend_hccl_timeout(self, is_default: bool) -> None:
        """Makes HCCL wait out a data outage, or warns if its timeout is too short for that."""
        timeout_s = float(os.environ.get(_HCCL_TIMEOUT, 0))
        if is_default:
            timeout_s = max(timeout_s, min(timeout_s + self._outage_s, _LONGEST_HCCL_TIMEOUT_S))
            os.environ[_HCCL_TIMEOUT] = f"{timeout_s:.0f}"
        if 0 < timeout_s <= self._outage_s:
            self.channel.warn(
                f"{_HCCL_TIMEOUT}={timeout_s:g} is within data.outage_timeout_s={self._outage_s:g}, "
                "so an outage that lasts longer than the first restarts the workers."
            )

    def _open_accelerator(self) -> Accelerator:
        """Opens this rank's device. Failed checks of the node join any error, or else become warnings."""
        is_first_npu = self.info.device == "npu" and self.info.local_rank == 0
        checks = node_checks.check_node(quick=True) if is_first_npu else []
        problems = [f"{check.name}: {check.detail}. {check.fix}" for check in checks if check.status == "fail"]
        try:
            from raynpu.accelerators.choice import accelerator_class

            kind = accelerator_class(self.info.device)
        except (InputError, RuntimeError, ImportError, OSError) as error:
            if not problems:
                raise
            raise InputError("\n".join([str(error).strip(), *problems])) from None
        try:
            accelerator = self._open_when_free(kind)
        except DeviceFault as fault:
            raise type(fault)("\n".join([str(fault), *problems]), fault.suspects) from None
        self.channel.mark("preparing data", slow=True)
        for problem in problems:
            self.channel.warn(f"{self.info.node}: {problem}")
        return accelerator

    def _open_when_free(self, kind: type[Accelerator]) -> Accelerator:
        """Opens the device, and retries while it is busy: a killed rank's chip and memory stay taken for seconds."""
        deadline = time.monotonic() + self.config.recovery.device_timeout_s
        while True:
            self.channel.mark_device_work(OPENING)
            try:
                return self._open(kind)
            except RuntimeError as error:
                is_taken = failures.is_busy(error) or failures.is_out_of_memory(error)
                if not is_taken or time.monotonic() > deadline:
                    raise DeviceFault(f"its device does not open: {failures.text_of(error)}") from None
            time.sleep(_BUSY_RETRY_S)

    def _open(self, kind: type[Accelerator]) -> Accelerator:
        from raynpu.training.device_check import check_matmul

        count = kind.count()
        index = self.info.local_rank
        # Without a mask it was torchrun or Slurm that chose the device, and one too many is bad input.
        if self.info.device == "cpu" or (index >= count and not self.info.environment):
            return kind(index, self.config.npu)
        # The runtime cuts the visible devices short at the first one that is missing.
        if index >= count:
            mask = "".join(f" with {name}={value}" for name, value in self.info.environment.items())
            raise DeviceFault(f"its device has vanished: torch sees {count}{mask}.", [self.info.rank - index + count])
        accelerator = kind(index, self.config.npu)
        if self.config.npu.jit_compile:
            self.channel.mark("compiling a product", slow=True)
        check_matmul(accelerator)
        return accelerator

    def _configure_torch(self) -> None:
        import torch

        threads = os.environ.get("OMP_NUM_THREADS", "")
        self.cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(int(threads) if threads.isdigit() else max(self.info.cores // self.info.local_size, 1))
        if self.config.engine.deterministic:
            self.cleanup.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True)

    def _forward_warnings(self) -> None:
        handler = logging.Handler(logging.WARNING)
        logger = logging.getLogger("raynpu")
        handler.emit = lambda record: self.channel.warn(record.getMessage())  # type: ignore[method-assign]
        logger.addHandler(handler)
        self.cleanup.callback(logger.removeHandler, handler)


def _configure_process(info: RankInfo, job: Job) -> Config:
    """Sets the environment, the working directory and the import path, and returns the config.

    This must come first. Importing a model asks the runtime for its devices, which fixes the runtime's settings.
    """
    config: Config = Config.model_validate(job.config)
    os.environ.update(job.variables)
    os.environ |= info.environment
    with suppress(OSError):
        os.chdir(job.folder)
    sys.path += [entry for entry in job.python_path if entry not in sys.path and "-packages" not in entry]
    if info.device == "npu":
        chip = _chip_of(info)
        eager = chip is not None and not config.engine.compile and installation.can_pause_task_queue()
        os.environ |= environment.runtime_defaults(os.environ, chip_name=chip.name if chip else None, eager=eager)
    return config


def _chip_of(info: RankInfo) -> smi.Chip | None:
    return _chips().get(info.device_id) if info.device == "npu" else None


@cache
def _chips() -> dict[str | None, smi.Chip]:
    """Returns the node's chips by logical id. The result is cached, since npu-smi takes seconds."""
    try:
        return {str(chip.logical_id): chip for chip in smi.query_chips()}
    except smi.SmiError:
        return {}


def _listen(address: str) -> socket.socket:
    """Opens the TCPStore's socket on the node's own address. Left to itself, torch would listen on every interface."""
    return socket.create_server(
        (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET, backlog=4096
    )
