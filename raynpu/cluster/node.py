"""The node process, which forks all of a job's ranks on one node and outlives them.

It does the slow imports once, and keeps a process on standby for each rank. It can stop a rank that no longer answers.
It has one thread, which keeps forking safe, and it never touches a device.
"""

from __future__ import annotations

import gc
import os
import signal
import sys
import time
from contextlib import nullcontext, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import NoReturn

from raynpu.cluster.batch import Batch
from raynpu.cluster.keeper import keep_segments
from raynpu.cluster.rank_process import RankProcess, fork
from raynpu.config.environment import scoped_environment
from raynpu.training import messages
from raynpu.training.channel import stop_signals
from raynpu.training.imports import import_ahead
from raynpu.training.messages import Message, Start, decode, encode, encode_report
from raynpu.training.worker import standby_key

_STACK_WAIT_S = 0.25


def serve(descriptor: int) -> NoReturn:
    for number in stop_signals():
        signal.signal(number, lambda *_: None)
    node = Node(Connection(descriptor))
    try:
        with suppress(EOFError, ConnectionError):
            while True:
                node.work()
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        node.kill_all()
        os._exit(0)


class Node:
    def __init__(self, owner: Connection) -> None:
        self._owner = owner
        self._processes: list[RankProcess] = []
        self._keeper: tuple[int, Connection] | None = None
        self._name = ""
        self._start: Start | None = None
        self._batch = Batch()

    def work(self) -> None:
        open_connections = [process.connection for process in self._processes if not process.connection.closed]
        # A process whose connection has closed is about to exit. Otherwise polling only has to detect a frozen one.
        timeout_s = 0.25 if len(open_connections) == len(self._processes) else 0.005
        ready = wait(self._connections(), min(timeout_s, self._batch.due - time.monotonic()))
        for connection in open_connections:
            if connection in ready:
                self._relay(connection)
        if self._keeper and self._keeper[1] in ready:
            self._report(self._keeper[1].recv_bytes())
        if self._owner in ready:
            self._handle_order(decode(self._owner.recv_bytes()))
        self._reap()
        if time.monotonic() >= self._batch.due:
            self._owner.send_bytes(self._batch.take())

    def kill_all(self) -> None:
        for process in self._processes:
            process.kill()

    def _handle_order(self, order: Message) -> None:
        match order:
            case messages.Preload():
                _preload(order)
            case messages.OpenNode():
                self._name, self._keeper = order.node, fork(partial(keep_segments, order), self._connections())
            case messages.CloseNode():
                self._close()
            case Start():
                self._start_ranks(order)
            case messages.StandBy() if self._start:
                for info in self._start.ranks:
                    self._processes.append(RankProcess(self._connections(), (info, self._start.job)))
            case messages.Kill():
                self._kill_ranks()
            case messages.ListSegments() | messages.KeepSegments() | messages.StoreSegments() if self._keeper:
                self._keeper[1].send_bytes(encode(order))
            case messages.Meet() | messages.Stop():
                for process in self._ranks():
                    process.send(order)

    def _start_ranks(self, order: Start) -> None:
        self._start = order
        standbys = [process for process in self._processes if process.key and not process.has_ended]
        for info in order.ranks:
            key = standby_key(info, order.job)
            process = next((standby for standby in standbys if standby.key == key), None)
            if process is None:
                self._processes.append(process := RankProcess(self._connections()))
            process.key = None
            process.start(order.model_copy(update={"ranks": [info]}))
        for standby in standbys:
            if standby.key:
                standby.key = None
                standby.kill()

    def _ranks(self) -> list[RankProcess]:
        """The ranks of the latest attempt. An earlier one's may be stuck in the device's driver."""
        attempt = self._start.attempt if self._start else None
        return [process for process in self._processes if process.order and process.order.attempt == attempt]

    def _kill_ranks(self) -> None:
        ranks, deadline = self._ranks(), time.monotonic() + _STACK_WAIT_S
        for rank in ranks:
            rank.end_with_stack()
        while time.monotonic() < deadline and not all(rank.has_ended for rank in ranks):
            time.sleep(0.005)
        for rank in ranks:
            rank.kill()

    def _close(self) -> None:
        self.kill_all()
        for process in self._processes:
            process.key = process.order = None
        if self._keeper:
            pid, connection = self._keeper
            connection.send_bytes(encode(messages.CloseNode()))
            os.waitpid(pid, 0)
            connection.close()
        self._keeper = self._start = None
        self._report(encode_report(messages.NodeClosed(node=self._name)))

    def _connections(self) -> list[Connection]:
        connections = [self._owner]
        connections += [process.connection for process in self._processes if not process.connection.closed]
        if self._keeper:
            connections.append(self._keeper[1])
        return connections

    def _relay(self, connection: Connection) -> None:
        try:
            line = connection.recv_bytes()
        except (EOFError, OSError):
            connection.close()
            return
        # After CloseNode the owner has stopped listening.
        if self._keeper:
            self._report(line)

    def _report(self, line: bytes) -> None:
        self._batch.add(line, self._start.batch_s if self._start else 0)

    def _reap(self) -> None:
        for process in list(self._processes):
            pid, status = os.waitpid(process.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if not pid:
                continue
            message: Message
            if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
                message = messages.Frozen(frozen=os.WIFSTOPPED(status))
            else:
                self._processes.remove(process)
                # Also kill its data loader's workers.
                with suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
                while not process.connection.closed and process.connection.poll():
                    self._relay(process.connection)
                message = process.close(status)
            if process.order:
                self._report(encode_report(message, process.order.attempt, process.order.ranks[0].rank))
            elif os.WIFSTOPPED(status):
                process.key = None
                process.kill()


def _preload(order: messages.Preload) -> None:
    if order.device == "cpu":
        sys.modules["torch_npu"] = None  # type: ignore[assignment]
    os.environ["DS_ACCELERATOR"] = order.device
    gc.disable()
    # A module that asks whether there is a GPU must not start CUDA's runtime here.
    with scoped_environment({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}) if order.device == "cuda" else nullcontext():
        import_ahead(order.modules)
    # The garbage collector then skips these objects, so their pages stay shared with the forked ranks.
    gc.freeze()
    gc.enable()
    # A rank on a GPU or NPU has more imports to do.
    gc.set_threshold(100_000)
