"""A rank's channel to the driver: orders come in, and messages and heartbeats go out."""

import ctypes
import queue
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Protocol

from raynpu.data.remote.outage import OutageMonitor
from raynpu.training.messages import Exit, Heartbeat, Message, Pace, Patience, Stop, Warned, decode, encode_report

BEAT_S = 0.5


def stop_signals() -> list[signal.Signals]:
    """Returns the signals that ask a job to save and stop. Under `nohup`, SIGHUP stays ignored."""
    is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if is_ignored else [signal.SIGHUP])]


def raise_open_file_limit() -> None:
    """Raises the soft limit on open files to the hard limit.

    The driver and each rank hold a socket or two for every rank, and the usual soft limit is 1,024.
    """
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    # macOS has no hard limit, and refuses a soft one that high.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class Link(Protocol):
    """A connection over a pipe, a socket or Ray calls. A read raises EOFError or OSError once the peer is gone."""

    def send_bytes(self, line: bytes, /) -> None: ...

    def poll(self, timeout_s: float, /) -> bool: ...

    def recv_bytes(self) -> bytes: ...


class DriverChannel:
    """Sends a rank's messages to the driver. A background thread receives orders and sends heartbeats."""

    def __init__(
        self, connection: Link, on_exit: Callable[[int], None], step_cell: ctypes.c_int64 | None = None
    ) -> None:
        """`step_cell` holds the step in memory that a watching process shares, and can read after this one dies.

        Without it, the rank sends its stack with its heartbeats.
        """
        self._connection = connection
        self._on_exit = on_exit
        self._sends_stacks = step_cell is None
        self._step_cell = ctypes.c_int64() if step_cell is None else step_cell
        self._sending = threading.RLock()
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._sender: tuple[str, int] | None = None
        self._postponed: Message | None = None
        self._thread = 0
        # The number of marks so far, the current phase, and that phase's time limit.
        self._place: tuple[int, str, Patience] = (0, "start-up", "slow")
        self.stop_requested = False
        self.closed = False
        # What a `Release` order must undo, since dropping the references would not free it.
        self.leftovers = ExitStack()
        self.pace: Pace | None = None
        self.outages = OutageMonitor()
        # Returns the fields of a `Heartbeat` that say how far the rank is in its collectives.
        self.position: Callable[[], dict[str, object]] = dict
        threading.Thread(target=self._listen, name="raynpu-channel", daemon=True).start()

    @property
    def step(self) -> int:
        return int(self._step_cell.value)

    @property
    def phase(self) -> str:
        return self._place[1]

    def begin(self, attempt: str, rank: int) -> None:
        """Resets the channel for a new attempt, which runs in the calling thread."""
        self._thread = threading.get_ident()
        self._step_cell.value = 0
        self.outages = OutageMonitor()
        self._place = (0, "start-up", "slow")
        self.pace = None
        self._sender = (attempt, rank)

    def end(self) -> None:
        self._sender = None
        self.position = dict
        self._postponed = None

    def mark(self, phase: str, slow: bool = False, step: int | None = None) -> None:
        """Tells the watchdog that the rank has entered `phase`. With `slow`, the phase has the longer time limit."""
        if step is not None:
            self._step_cell.value = step
        self._move(phase, "slow" if slow else "step")

    def mark_device_work(self, phase: str) -> None:
        """Marks a phase that has the time limit for opening and checking a device."""
        self._move(phase, "device")

    def allow_slow_work(self) -> None:
        """Gives the current phase the time limit of slow work, until the next mark."""
        mark, phase, _ = self._place
        self._place = mark, phase, "slow"

    def send(self, message: Message) -> None:
        with self._sending, suppress(OSError):
            messages = [self._postponed, message] if self._postponed else [message]
            self._postponed = None
            if sender := self._sender:
                for each in messages:
                    self._connection.send_bytes(encode_report(each, *sender))

    def send_later(self, message: Message) -> None:
        """Sends the message before the next message or heartbeat, unless a later call replaces it first."""
        with self._sending:
            self._postponed = message

    def warn(self, text: str) -> None:
        self.send(Warned(text=text))

    def next_order(self) -> Message:
        return self._orders.get()

    def _take(self, order: Message) -> None:
        """Queues an order for `next_order`. The listening thread calls this."""
        self._orders.put(order)

    def _move(self, phase: str, patience: Patience) -> None:
        mark, _, earlier = self._place
        self._place = mark + 1, phase, patience
        # A call into the device's driver may hang while it holds the GIL, and then no later heartbeat is sent.
        if "device" in (earlier, patience):
            self._beat(with_stack=False)

    def _beat(self, with_stack: bool) -> None:
        with self._sending:
            mark, phase, patience = self._place
            stack = self._stack() if with_stack else None
            place = {"mark": mark, "phase": phase, "patience": patience, **self.position()}
            state = {"step": self.step, "pace": self.pace, "stack": stack, "outage": self.outages.outage}
            self.send(Heartbeat.model_validate(state | place))

    def _listen(self) -> None:
        last_beat = 0.0
        last_mark = None
        beats_in_place = 0
        while True:
            try:
                order = decode(self._connection.recv_bytes()) if self._connection.poll(BEAT_S) else None
            except (EOFError, OSError):
                order = Exit(status=1)
            if isinstance(order, Stop):
                self.stop_requested = True
            elif isinstance(order, Exit):
                self.stop_requested = self.closed = True
                self.outages.request_stop()
                self._on_exit(order.status)
                self._orders.put(order)
                return
            elif order:
                self._take(order)
            if self.stop_requested:
                self.outages.request_stop()
            if self._sender and time.monotonic() - last_beat >= BEAT_S:
                beats_in_place = beats_in_place + 1 if self._place[0] == last_mark else 0
                last_beat = time.monotonic()
                last_mark = self._place[0]
                # A stack is long, so it goes out at doubling intervals.
                self._beat(with_stack=self._sends_stacks and beats_in_place.bit_count() == 1)

    def _stack(self) -> str:
        return "".join(traceback.format_stack(sys._current_frames().get(self._thread), limit=20))
