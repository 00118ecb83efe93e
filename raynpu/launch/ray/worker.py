"""The function that Ray Train runs in each worker, which is a rank."""

from __future__ import annotations

import ctypes
import itertools
import logging
import os
import queue
import tempfile
import threading
import warnings
from contextlib import suppress
from typing import Any

import ray
from ray import train
from ray.actor import ActorHandle

from raynpu.checkpoint.store import checkpoint_folder
from raynpu.errors import RunFailed
from raynpu.launch.rank_process import enable_stack_dumps, limit_exit_time
from raynpu.launch.ray.errors import reason_of
from raynpu.launch.ray.keeper import Arrival, keeper_named
from raynpu.launch.ray.variables import rank_environment
from raynpu.storage import Location
from raynpu.training.channel import DriverChannel
from raynpu.training.heir import Heir
from raynpu.training.messages import Committed, Dismissed, Failed, Message, Orphaned, Start, Will
from raynpu.training.worker import dedicate_process, run_attempt

_ASK_TIMEOUT_S = 60
logger = logging.getLogger(__name__)
# Ray Train's controller loads this file too, and would warn the user of its own use of Ray Data.
warnings.filterwarnings("ignore", "`ExecutionOptions.exclude_resources` is deprecated")


def run_worker(config: dict[str, str]) -> None:
    """Registers this worker with the coordinator, waits to be admitted to an attempt, and runs it as a rank."""
    quiet_console_logs()
    limit_exit_time()
    context = ray.get_runtime_context()
    rank = train.get_context().get_world_rank()
    with tempfile.TemporaryFile() as trace:
        step_cell = enable_stack_dumps(trace)
        group = ray.util.get_current_placement_group()
        process = os.getpid(), threading.get_native_id(), trace.fileno()
        arrival = Arrival(rank, context.get_node_id(), context.get_accelerator_ids(), group.id.hex(), *process)
        workers = train.get_context().get_world_size()
        if not (seat := ray.get(keeper_named(config["coordinator"]).arrive.remote(config["id"], arrival, workers))):
            raise RunFailed("The job no longer needs this worker.")
        attempt, keeper_name = seat
        keeper = keeper_named(keeper_name)
        variables = rank_environment(dict(os.environ), ray.get(keeper.variables.remote()))
        os.environ.pop("OMP_NUM_THREADS", None)
        os.environ.update(variables)
        _serve(_WorkerChannel(_KeeperLink(keeper, attempt, rank), step_cell), rank)


def quiet_console_logs() -> None:
    """Keeps the logs of Ray Train and raynpu, and all below a warning, off the console.

    The driver tells the user what Ray Train and the ranks have to say. Ray's log files still get all of it.
    """

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING and not record.name.startswith(("ray.train", "raynpu"))

    for name in ("", "ray.train"):
        for handler in logging.getLogger(name).handlers:
            if isinstance(handler, logging.StreamHandler) and handler.name == "console":
                handler.filters = [is_shown]


def _serve(channel: _WorkerChannel, rank: int) -> None:
    """Runs one attempt. If the driver has died meanwhile, this also commits the last checkpoint."""
    order = channel.next_order()
    if not isinstance(order, Start):
        raise RunFailed("The job ended before its ranks had started.")
    (info,) = (info for info in order.ranks if info.rank == rank)
    logger.info("This worker is %s.", info)
    dedicate_process(info.device)
    ending = run_attempt(channel, order, info, _ask_node)
    if isinstance(ending, Failed):
        raise RunFailed(f"{ending.text}\n{ending.detail}")
    channel.may_return.wait()
    if channel.is_orphaned:
        channel.heir.commit(ending.outcome.get("last_shards") or [])


class _WorkerChannel(DriverChannel):
    """A channel to the driver that also reports checkpoints to Ray Train, and handles the driver's death."""

    def __init__(self, link: _KeeperLink, step_cell: ctypes.c_int64) -> None:
        self.heir = Heir()
        self.may_return = threading.Event()
        self.is_orphaned = False
        self._actor = ray.get_runtime_context().current_actor
        # `ray.train.report` waits for all ranks and for Ray Train's next poll, so the loop never calls it.
        self._to_report: queue.SimpleQueue[Committed | Dismissed] = queue.SimpleQueue()
        threading.Thread(target=self._report_checkpoints, name="raynpu-reports", daemon=True).start()
        super().__init__(link, lambda status: ray.kill(self._actor), step_cell)

    def send(self, message: Message) -> None:
        self.heir.note(message)
        super().send(message)

    def _take(self, order: Message) -> None:
        match order:
            case Committed() | Dismissed():
                self._to_report.put(order)
            case Will():
                self.heir.will = order
            case Orphaned():
                self._save_and_end()
            case _:
                super()._take(order)

    def _save_and_end(self) -> None:
        self.is_orphaned = self.stop_requested = True
        if self.pace is None or not self.heir.take_lease():
            ray.kill(self._actor)
        self.may_return.set()

    def _report_checkpoints(self) -> None:
        try:
            while isinstance(committed := self._to_report.get(), Committed):
                storage = train.get_context().get_storage()
                run = Location(storage.storage_filesystem, storage.experiment_fs_path)
                checkpoint = train.Checkpoint(checkpoint_folder(run, committed.step).path, run.filesystem)
                metrics = committed.metrics | {"step": committed.step}
                train.report(metrics, checkpoint, checkpoint_upload_mode=train.CheckpointUploadMode.NO_UPLOAD)
        except ray.exceptions.RayError:
            # Ray Train is ending the workers.
            return
        self.may_return.set()


class _KeeperLink:
    """A `Link` to the driver through this node's keeper.

    Sending does not wait and needs no Python thread, since a rank may hang with the GIL right after it.
    """

    def __init__(self, keeper: ActorHandle, attempt: str, rank: int) -> None:
        self._keeper = keeper
        self._attempt = attempt
        self._rank = rank
        self._sent = itertools.count()
        self._received = itertools.count()
        self._await_order()

    def send_bytes(self, line: bytes) -> None:
        with suppress(ray.exceptions.RayError):
            self._keeper.post.remote(self._attempt, self._rank, next(self._sent), line)

    def poll(self, timeout_s: float) -> bool:
        return bool(ray.wait([self._order], timeout=timeout_s)[0])

    def recv_bytes(self) -> bytes:
        try:
            order = bytes(ray.get(self._order))
        except ray.exceptions.RayError:
            raise EOFError from None
        self._await_order()
        return order

    def _await_order(self) -> None:
        self._order = self._keeper.order.remote(self._attempt, next(self._received))


def _ask_node(folder: str, method: str, *arguments: object) -> Any:
    """Calls a method of the `SegmentFolder` named `folder`, on the node that has it. Raises OSError if that fails."""
    try:
        return ray.get(keeper_named(folder).ask_folder.remote(method, *arguments), timeout=_ASK_TIMEOUT_S)
    except (ray.exceptions.RayError, ValueError) as error:
        raise OSError(reason_of(error)) from None
