"""A rank's line to the driver: orders come in, and messages and heartbeats go out. All are JSON objects."""

import ctypes
import json
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

Message = dict[str, Any]
BEAT_S = 0.5


def stop_signals() -> list[signal.Signals]:
    """Those that ask a job to save and stop. Under `nohup` a hang-up stays ignored."""
    is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if is_ignored else [signal.SIGHUP])]


def send(connection: Connection, message: Message) -> None:
    connection.send_bytes(json.dumps(message).encode())


def receive(connection: Connection) -> Message:
    return dict(json.loads(connection.recv_bytes()))


class Link:
    def __init__(self, connection: Connection, on_exit: Callable[[int], None], step_cell: Any = None) -> None:
        """`step_cell` is memory shared with the host, which can read it when this process no longer can."""
        self._connection, self._on_exit = connection, on_exit
        self._step_cell = ctypes.c_int64() if step_cell is None else step_cell
        self._sending = threading.Lock()
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._sender: Message = {}
        self._thread = 0
        self.stop_requested = self.closed = False
        # Goes out with every heartbeat.
        self.status: Message = {}
        self.count_collectives: Callable[[], int] = lambda: 0
        threading.Thread(target=self._listen, name="raynpu-link", daemon=True).start()

    def begin(self, attempt: int, rank: int) -> None:
        self._thread = threading.get_ident()
        self.status = {"mark": 0, "step": 0, "phase": "start-up", "slow": True}
        self._sender = {"attempt": attempt, "rank": rank}

    def end(self) -> None:
        self._sender, self.count_collectives = {}, lambda: 0

    def mark(self, phase: str, slow: bool = False, **facts: Any) -> None:
        """Record progress. Every rank marks the same places, so that their counts can be compared."""
        self.status = {**self.status, "mark": self.status["mark"] + 1, "phase": phase, "slow": slow, **facts}
        self._step_cell.value = self.status["step"]

    def send(self, kind: str, **fields: Any) -> None:
        with self._sending, suppress(OSError):
            send(self._connection, {"kind": kind, **self._sender, **fields})

    def warn(self, text: str) -> None:
        self.send("warning", text=text)

    def next_order(self) -> Message:
        return self._orders.get()

    def _listen(self) -> None:
        last_beat, last_mark = 0.0, None
        while True:
            try:
                order = receive(self._connection) if self._connection.poll(BEAT_S) else None
            except (EOFError, OSError):
                order = {"order": "exit", "status": 1}
            if order and order["order"] == "stop":
                self.stop_requested = True
            elif order and order["order"] == "exit":
                self.stop_requested = self.closed = True
                self._on_exit(order["status"])
                self._orders.put(order)
                return
            elif order:
                self._orders.put(order)
            if self._sender and time.monotonic() - last_beat >= BEAT_S:
                status = self.status
                stack = self._stack() if status["mark"] == last_mark else None
                self.send("beat", **status, collectives=self.count_collectives(), stack=stack)
                last_beat, last_mark = time.monotonic(), status["mark"]

    def _stack(self) -> str:
        return "".join(traceback.format_stack(sys._current_frames().get(self._thread), limit=20))
