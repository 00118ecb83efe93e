"""A node's reports to the driver. Under Ray each send is a remote call, so routine reports are batched."""

import math
import time

from raynpu.training.messages import Beat, type_of_report


class Batch:
    def __init__(self) -> None:
        # When it must be sent, by `time.monotonic`.
        self.due = math.inf
        self._beats: dict[bytes, bytes] = {}
        self._others: list[bytes] = []

    def add(self, line: bytes, routine_delay_s: float) -> None:
        kind = type_of_report(line)
        if kind is Beat:
            # Only each rank's latest heartbeat matters.
            self._beats[line.partition(b"{")[0]] = line
        else:
            self._others.append(line)
        delay_s = routine_delay_s if kind.is_routine else 0
        self.due = min(self.due, time.monotonic() + delay_s)

    def take(self) -> bytes:
        lines = [*self._beats.values(), *self._others]
        self.due, self._beats, self._others = math.inf, {}, []
        return b"\n".join(lines)
