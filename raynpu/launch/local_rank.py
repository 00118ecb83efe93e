"""The entry point of a rank that is a child process of the driver."""

import os
import signal
import sys
from multiprocessing.connection import Connection
from typing import NoReturn

from raynpu.checkpoint.snapshots.segments import clear_abandoned
from raynpu.launch.rank_process import enable_stack_dumps
from raynpu.training.channel import DriverChannel, stop_signals
from raynpu.training.messages import Start
from raynpu.training.worker import dedicate_process, run_attempt


def serve(pipe: int, trace: int) -> NoReturn:
    """Runs one attempt and exits. `pipe` and `trace` are the file descriptors that `LocalLauncher` has passed on."""
    with open(trace, "r+b") as file:
        channel = DriverChannel(Connection(pipe), _leave_without_driver, enable_stack_dumps(file))
        for number in stop_signals():
            signal.signal(number, lambda *_: setattr(channel, "stop_requested", True))
        if isinstance(order := channel.next_order(), Start):
            dedicate_process(order.ranks[0].device)
            run_attempt(channel, order, order.ranks[0])
        sys.stdout.flush()
        # After a failure, Python's own exit could wait for a dead peer.
        os._exit(0)


def _leave_without_driver(status: int) -> None:
    clear_abandoned()
    os._exit(status)
