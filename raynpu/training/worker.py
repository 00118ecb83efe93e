"""A rank's life: take an order, meet the other ranks, bind the device, run the job, report how it ended."""

from __future__ import annotations

import importlib
import logging
import os
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any

from raynpu.accelerators.npu import environment, node_checks, smi
from raynpu.config.environment import scoped_environment
from raynpu.config.schema import Config
from raynpu.distributed.seat import Seat
from raynpu.errors import InputError, Interrupted
from raynpu.training import failures
from raynpu.training.job import Job
from raynpu.training.link import Link, Message

if TYPE_CHECKING:
    from raynpu.accelerators.base import Accelerator
    from raynpu.distributed.world import World


def run_attempt(link: Link, order: Message) -> None:
    seat, job = Seat(**order["seat"]), Job(**order["job"])
    link.begin(order["attempt"], seat.rank)
    try:
        with ExitStack() as cleanup:
            worker = Worker(link, seat, job, cleanup)
            module, _, function = job.entry.partition(":")
            outcome = getattr(importlib.import_module(module), function)(worker)
        link.send("done", **outcome)
    except BaseException as error:
        link.send("failed", step=link.status["step"], **failures.describe(error, "step_s" in link.status))
    link.end()


class Worker:
    def __init__(self, link: Link, seat: Seat, job: Job, cleanup: ExitStack) -> None:
        """Settles the environment. Importing a model touches the device, so nothing may do that earlier."""
        self.link, self.seat, self.job, self.cleanup = link, seat, job, cleanup
        self.config: Config[Any, Any] = Config.model_validate(job.config)
        cleanup.enter_context(scoped_environment(seat.environment))
        with suppress(OSError):
            os.chdir(job.folder)
        sys.path += [entry for entry in job.python_path if entry not in sys.path and "-packages" not in entry]
        self._forward_warnings()
        self._listener = cleanup.enter_context(_listen(seat.address)) if seat.rank == 0 else None
        chip = self._chip()
        self._meeting = self._meet(chip)
        if interface := environment.interface_of(seat.address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if seat.device == "npu":
            self._configure_hccl(chip, interface)
        if self.config.engine.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            os.environ.setdefault("HCCL_DETERMINISTIC", "true")
        self.accelerator = self._bind()

    @cached_property
    def world(self) -> World:
        """Starts the process groups. Prepare data first: waiting here does not count against HCCL's timeouts."""
        import torch.distributed as dist

        from raynpu.distributed.world import World

        self.link.mark("rendezvous", slow=True)
        patience_s = self.config.recovery.slow_phase_timeout_s + 60
        store = dist.TCPStore(
            self._meeting["address"],
            self._meeting["port"],
            self.seat.size,
            is_master=self._listener is not None,
            timeout=timedelta(seconds=patience_s),
            master_listen_fd=self._listener.detach() if self._listener else None,
        )
        if self.seat.device == "npu":
            patience_s = max(patience_s, environment.group_timeout_s(os.environ))
        world = World(self.seat, self.accelerator, store, patience_s, self.config.engine.tensor_parallel)
        self.cleanup.push(lambda failed, *_: world.close(wait=not failed))
        self.link.count_collectives = world.collectives_started
        return world

    def announce(self, **facts: Any) -> None:
        accelerator = self.accelerator
        device = {"device": str(accelerator.device), "backend": accelerator.backend, "chip": accelerator.chip}
        self.link.send("started", pid=os.getpid(), versions=node_checks.versions(), **device, **facts)

    def _meet(self, chip: smi.Chip | None) -> Message:
        """Through the driver, so the address is rank 0's own wherever that runs."""
        logical_id = int(self.seat.device_id or 0) if self.seat.device == "npu" else 0
        self.link.send(
            "arrived",
            port=self._listener.getsockname()[1] if self._listener else None,
            host_name=socket.gethostname(),
            physical_id=logical_id if chip is None or chip.physical_id is None else chip.physical_id,
        )
        self.link.mark("start-up", slow=True)
        meeting = self.link.next_order()
        if meeting["order"] != "meet":
            raise Interrupted("The job ended before the ranks met.")
        return meeting

    def _chip(self) -> smi.Chip | None:
        if self.seat.device == "npu":
            with suppress(smi.SmiError):
                return next((chip for chip in smi.query_chips() if str(chip.logical_id) == self.seat.device_id), None)
        return None

    def _configure_hccl(self, chip: smi.Chip | None, interface: str | None) -> None:
        if self._meeting["rank_table"]:
            folder = self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="raynpu-"))
            # HCCL refuses a path with a symbolic link in it.
            os.environ["RANK_TABLE_FILE"] = path = os.path.join(os.path.realpath(folder), "rank_table.json")
            with open(path, "w") as file:
                file.write(self._meeting["rank_table"])
        os.environ |= environment.hccl_defaults(
            os.environ,
            rank_table="RANK_TABLE_FILE" in os.environ,
            interface=interface,
            first_device=self._meeting["first_device"],
            chip_name=chip.name if chip else None,
            eager=chip is not None and not self.config.engine.compile,
        )

    def _bind(self) -> Accelerator:
        is_first_npu = self.seat.device == "npu" and self.seat.local_rank == 0
        checks = node_checks.check_node(quick=True) if is_first_npu else []
        problems = [f"{check.name}: {check.detail}. {check.fix}" for check in checks if check.status == "fail"]
        try:
            import torch

            from raynpu.accelerators.base import accelerator_class

            accelerator = accelerator_class(self.seat.device)(self.seat.local_rank, self.config.npu)
        except (InputError, RuntimeError, ImportError, OSError) as error:
            if not problems:
                raise
            raise InputError("\n".join([str(error).strip(), *problems])) from None
        for problem in problems:
            self.link.warn(f"{self.seat.node}: {problem}")
        threads = os.environ.get("OMP_NUM_THREADS", "")
        self.cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(int(threads) if threads.isdigit() else max(self.seat.cores // self.seat.local_size, 1))
        if self.config.engine.deterministic:
            self.cleanup.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True)
        return accelerator

    def _forward_warnings(self) -> None:
        handler, logger = logging.Handler(logging.WARNING), logging.getLogger("raynpu")
        handler.emit = lambda record: self.link.warn(record.getMessage())  # type: ignore[method-assign]
        logger.addHandler(handler)
        self.cleanup.callback(logger.removeHandler, handler)


def _listen(address: str) -> socket.socket:
    """On the node's own address, where torch would listen on every interface."""
    return socket.create_server(
        (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET, backlog=4096
    )
