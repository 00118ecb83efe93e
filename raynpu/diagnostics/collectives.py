"""The self-test's work in each rank: it checks every collective's result, then times them and the device."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from raynpu.accelerators.base import DTYPES
from raynpu.diagnostics.results import CollectiveCheck, CollectiveTiming, RankResult
from raynpu.diagnostics.timing import best_seconds
from raynpu.kernels.selection import kernel_faults, select_kernels
from raynpu.training.worker import Worker

LARGE_SHAPE = (32, 255, 255, 3)
# The share of a tensor's bytes that crosses the busiest link, which makes rates comparable between group sizes.
BUS_FACTORS: dict[str, Callable[[int], float]] = {
    "all_reduce": lambda ranks: 2 * (ranks - 1) / ranks,
    "all_gather": lambda ranks: (ranks - 1) / ranks,
    "reduce_scatter": lambda ranks: (ranks - 1) / ranks,
    "all_to_all": lambda ranks: (ranks - 1) / ranks,
    "broadcast": lambda ranks: 1.0,
    "send_receive": lambda ranks: 1.0,
}
_SIZES = (1 << 12, 1 << 18, 1 << 22, 1 << 25, 1 << 28)
# A collective that takes longer than this is not timed at a larger size.
_LONG_ENOUGH_S = 0.02
# A rank below `_RETRY_BELOW` of the median rate is timed again after a pause, up to `_RETRIES` times.
_RETRIES = 4
_RETRY_BELOW = 0.75
_PAUSE_S = 0.3
# At this rate or above, a step of a real model takes a second or less.
_FAST_TFLOPS = 20
_PERIOD = 4099
_PART = 1031


def run(worker: Worker) -> RankResult:
    """Runs the self-test in one rank, and returns what the rank found."""
    test = _RankTest(worker)
    accelerator = worker.accelerator
    worker.announce()
    dtypes = {name: dtype for name, dtype in DTYPES.items() if name != "bf16" or accelerator.has_bf16()}
    checks = [
        test.check(name, label, dtype)
        for label, dtype in (dtypes | {"int64": torch.int64}).items()
        for name in BUS_FACTORS
    ]
    checks.append(test.check_large())
    precision = accelerator.default_precision()
    fused: dict[str, str | None] = {}
    if worker.job.arguments["acceptance"]:
        worker.channel.mark("checking fused operators", slow=True)
        fused = {
            f"{name} {label}": fault for label in dtypes for name, fault in kernel_faults(accelerator, label).items()
        }
    result: RankResult = {
        "checks": checks,
        "timings": [timing for name in BUS_FACTORS for timing in test.time(name)] if worker.info.size > 1 else [],
        "link_s": test.time_link(),
        "tflops": {name: test.time_matmul(DTYPES[name]) for name in dict.fromkeys(["fp32", precision])},
        "fused": fused,
        "speed": None,
        "verify": [],
    }
    worker.channel.mark("timing fused operators and a step", slow=True)
    speed = _speed(worker, precision, result["tflops"][precision]) if worker.info.rank == 0 else None
    if worker.info.rank == 0 and worker.job.arguments["acceptance"]:
        from raynpu.diagnostics.families import verify_families

        is_fast = result["tflops"][precision] >= _FAST_TFLOPS
        result["verify"] = verify_families(worker.config, accelerator, is_fast, partial(worker.channel.mark, slow=True))
    worker.world.gather(None)
    return result | {"speed": speed}


def _speed(worker: Worker, precision: str, tflops: float) -> dict[str, object] | None:
    """Times the fused operators and a step. Skips a CPU, and a slow device unless this is the acceptance test."""
    accelerator = worker.accelerator
    is_fast = tflops >= _FAST_TFLOPS
    if accelerator.kind == "cpu" or not (is_fast or worker.job.arguments["acceptance"]):
        return None
    from raynpu.diagnostics.speed import compare_speeds

    kernels = select_kernels(worker.config, accelerator, precision, worker.channel.warn)
    peak_tflops = worker.config.cluster.peak_tflops or accelerator.known_peak_tflops(precision)
    try:
        return compare_speeds(accelerator, kernels, precision, is_fast, peak_tflops)
    except torch.OutOfMemoryError:
        worker.channel.warn("The device has too little free memory to time a step of Qwen3-0.6B.")
        return None


class _RankTest:
    """One rank's checks and timings. All ranks must call the same public methods in the same order."""

    def __init__(self, worker: Worker) -> None:
        self._channel = worker.channel
        self._world = worker.world
        self._accelerator = worker.accelerator
        self._rank = self._world.rank
        self._size = self._world.size
        self._device = worker.accelerator.device
        # Small whole numbers that differ by rank and position. Their sums are exact even in bf16, in any order.
        self._patterns = torch.randint(-2, 3, (self._size, _PERIOD), generator=torch.Generator().manual_seed(0))
        self._seen: set[str] = set()
        self._best_of = partial(best_seconds, worker.accelerator)

    def check(self, name: str, label: str, dtype: torch.dtype) -> CollectiveCheck:
        """Runs a collective on known values, and reports the ranks whose data arrived wrong at this rank."""
        self._mark(name, f"{name} in {label}")
        rank = self._rank
        size = self._size
        mine = self._patterns[rank]
        total = self._patterns.sum(0)
        # The factor exceeds 32 bits, so it exposes a backend that truncates int64.
        values = partial(self._values, dtype=dtype, factor=2**33 + 1 if dtype == torch.int64 else 1)
        tensor = values(mine, 0, size * _PART).to(self._device)
        parts = self._operation(name, tensor)().cpu().split(_PART)
        # Each part of the result: the rank that it comes from, and where it starts in that rank's tensor.
        everyone = range(size)
        origins: dict[str, list[tuple[int | None, int]]] = {
            "all_reduce": [(None, part) for part in everyone],
            "all_gather": [(source, 0) for source in everyone],
            "reduce_scatter": [(None, rank)],
            "all_to_all": [(source, rank) for source in everyone],
            "broadcast": [(0, part) for part in everyone],
            "send_receive": [((rank - 1) % size, part) for part in everyone],
        }
        expected = [
            (source, values(total if source is None else self._patterns[source], part * _PART, _PART))
            for source, part in origins[name]
        ]
        wrong = {
            source for part, (source, wanted) in zip(parts, expected, strict=True) if not torch.equal(part, wanted)
        }
        return {"collective": name, "dtype": label, "wrong": list(wrong)}

    def check_large(self) -> CollectiveCheck:
        """Checks an all-reduce of one large fp32 tensor."""
        label = f"fp32 {'x'.join(map(str, LARGE_SHAPE))}"
        count = math.prod(LARGE_SHAPE)
        self._mark("all_reduce", f"all_reduce in {label}")
        tensor = self._values(self._patterns[self._rank], 0, count).view(LARGE_SHAPE).to(self._device)
        dist.all_reduce(tensor)
        is_right = torch.equal(tensor.cpu().flatten(), self._values(self._patterns.sum(0), 0, count))
        return {"collective": "all_reduce", "dtype": label, "wrong": [] if is_right else [None]}

    def time(self, name: str) -> list[CollectiveTiming]:
        """Times a collective at growing sizes, and reports the slowest rank's time for each."""
        timings: list[CollectiveTiming] = []
        for size in _SIZES:
            self._mark(name, f"timing {name}")
            tensor = torch.zeros(max(size // 4 // self._size, 1) * self._size, device=self._device)
            seconds = max(self._world.gather(self._best_of(3, self._operation(name, tensor))))
            rate = tensor.nbytes * BUS_FACTORS[name](self._size) / seconds / 1e9
            timings.append({"collective": name, "bytes": size, "latency_ms": seconds * 1000, "bus_gb_per_s": rate})
            if seconds > _LONG_ENOUGH_S and size >= _SIZES[1]:
                break
        return timings

    def time_link(self) -> float | None:
        """Returns the seconds of a round trip to the next rank, or None if there is only one rank.

        No rank is in two pairs at once, so a slow rank delays only its own pairs.
        """
        tensor = torch.zeros(1 << 16, device=self._device)
        seconds = None
        for turn in range(3 if self._size > 1 else 0):
            self._mark("send_receive", "timing links")
            self._world.gather(None)
            if self._turn_of(self._rank) == turn:
                after = (self._rank + 1) % self._size
                seconds = self._best_of(5, lambda to=after: (dist.send(tensor, to), dist.recv(tensor, to)))  # type: ignore[misc]
            elif self._turn_of(before := (self._rank - 1) % self._size) == turn:
                self._best_of(5, lambda to=before: (dist.recv(tensor, to), dist.send(tensor, to)))  # type: ignore[misc]
        return seconds

    def time_matmul(self, dtype: torch.dtype) -> float:
        """Returns the device's best TFLOPS on matrix products.

        A rank that is slower than the others is timed again, so that a brief dip does not mark its device as slow.
        """
        tflops = self._measure_in_turns(dtype, takes_part=True)
        for _ in range(_RETRIES):
            rates = self._world.gather(tflops)
            least = _RETRY_BELOW * statistics.median_high(rates)
            if min(rates) >= least:
                break
            time.sleep(_PAUSE_S)
            tflops = max(tflops, self._measure_in_turns(dtype, takes_part=tflops < least))
        return tflops

    def _measure_in_turns(self, dtype: torch.dtype, takes_part: bool) -> float:
        """Measures TFLOPS on one rank of a node at a time, since the ranks may share cores or a power budget."""
        info = self._world.info
        tflops = 0.0
        for turn in range(max(self._world.gather(info.local_size))):
            self._channel.mark("timing matrix products", slow=True)
            if takes_part and turn == info.local_rank:
                tflops = self._best_rate(dtype)
            self._world.gather(None)
        return tflops

    def _best_rate(self, dtype: torch.dtype) -> float:
        tflops = 0.0
        for width in (128, 256, 512, 1024, 2048, 4096, 8192):
            matrix = torch.randn(width, width).to(self._device, dtype)
            seconds = self._best_of(5, partial(torch.mm, matrix, matrix))
            tflops = max(tflops, 2 * width**3 / seconds / 1e12)
            if seconds > _LONG_ENOUGH_S / 4:
                break
        return tflops

    def _operation(self, name: str, tensor: Tensor) -> Callable[[], Tensor]:
        """Returns a function that runs the named collective on `tensor`, and returns its result."""
        output = torch.empty_like(tensor)
        part = len(tensor) // self._size
        calls: dict[str, tuple[Callable[[], object], Tensor]] = {
            "all_reduce": (lambda: dist.all_reduce(tensor), tensor),
            "all_gather": (lambda: dist.all_gather_into_tensor(output, tensor[:part]), output),
            "reduce_scatter": (lambda: dist.reduce_scatter_tensor(output[:part], tensor), output[:part]),
            "all_to_all": (lambda: dist.all_to_all_single(output, tensor), output),
            "broadcast": (lambda: dist.broadcast(tensor, 0), tensor),
            "send_receive": (lambda: self._ring_shift(tensor, output), output),
        }
        call, result = calls[name]
        return lambda: (call(), result)[1]

    def _ring_shift(self, tensor: Tensor, output: Tensor) -> None:
        """Sends `tensor` to the next rank of the ring, and receives the previous rank's into `output`."""
        if self._size == 1:
            output.copy_(tensor)
            return
        before = (self._rank - 1) % self._size
        for turn in range(3):
            if self._turn_of(self._rank) == turn:
                dist.send(tensor, (self._rank + 1) % self._size)
            elif self._turn_of(before) == turn:
                dist.recv(output, before)

    def _turn_of(self, sender: int) -> int:
        """Returns the turn (0 to 2) in which a rank sends. Neighbours on the ring never send in the same turn."""
        return 2 if sender == self._size - 1 else sender % 2

    def _mark(self, name: str, phase: str) -> None:
        """Reports the phase to the driver. A collective's first use counts as slow, since it sets up connections."""
        self._channel.mark(phase, slow=name not in self._seen)
        self._seen.add(name)

    @staticmethod
    def _values(pattern: Tensor, start: int, count: int, dtype: torch.dtype = torch.float32, factor: int = 1) -> Tensor:
        """Returns `count` values of the endlessly repeated pattern, from position `start` on, times `factor`."""
        return (pattern * factor).to(dtype).roll(-start).repeat(-(-count // _PERIOD))[:count].clone()
