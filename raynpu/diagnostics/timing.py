"""Times work on a device."""

import math
import time
from collections.abc import Callable

from raynpu.accelerators.base import Accelerator


def best_seconds(accelerator: Accelerator, repeats: int, call: Callable[[], object]) -> float:
    """Returns the shortest time of `repeats` calls, each including the device's work."""
    best = math.inf
    for _ in range(repeats):
        accelerator.synchronize()
        started = time.perf_counter()
        call()
        accelerator.synchronize()
        best = min(best, time.perf_counter() - started)
    return best
