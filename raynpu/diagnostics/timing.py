"""Times work on a device."""

import math
import time
from collections.abc import Callable
from typing import Any

from raynpu.accelerators.base import Accelerator


def best_seconds(accelerator: Accelerator, repeats: int, call: Callable[[], Any]) -> float:
    best = math.inf
    for _ in range(repeats):
        accelerator.synchronize()
        started = time.perf_counter()
        call()
        accelerator.synchronize()
        best = min(best, time.perf_counter() - started)
    return best
