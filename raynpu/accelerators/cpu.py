"""The host's CPU as an `Accelerator`."""

from __future__ import annotations

import ctypes
import platform
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from raynpu.accelerators.base import Accelerator
from raynpu.config.schema import NpuConfig

_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_MB = 1 << 20


class _CpuEvent:
    """A timestamp with the interface of a device's timing event."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """Does nothing, since work on the CPU is synchronous."""

    def elapsed_time(self, later: _CpuEvent) -> float:
        return (later._time - self._time) * 1000


class Cpu(Accelerator):
    kind = "cpu"

    def __init__(self, index: int, options: NpuConfig) -> None:
        self.device = torch.device("cpu")

    @classmethod
    def count(cls) -> int:
        return 1

    def bind_thread(self) -> None:
        """Does nothing, since every thread can use the CPU."""

    @property
    def chip(self) -> str:
        return f"{platform.machine()} CPU"

    def has_bf16(self) -> bool:
        return True

    def default_precision(self) -> str:
        # Most CPUs emulate half precision, tens of times slower than fp32.
        return "fp32"

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def host_buffer(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(size, dtype=dtype)

    def mark(self) -> _CpuEvent:
        return _CpuEvent()

    @contextmanager
    def tuned_allocator(self, favour_memory: bool) -> Iterator[None]:
        """Tunes glibc's malloc to keep freed memory for the next step, unless `favour_memory` is set.

        By default glibc returns a step's activations to the kernel, and the next step page-faults them in again.
        """
        if platform.libc_ver()[0] != "glibc":
            yield
            return
        glibc = ctypes.CDLL(None)
        # All-gathered weights would fragment the heap, so sharded runs use mmap from a smaller size on.
        glibc.mallopt(_M_MMAP_THRESHOLD, _MB if favour_memory else 32 * _MB)
        if not favour_memory:
            glibc.mallopt(_M_TRIM_THRESHOLD, 1024 * _MB)
            # The heaps of per-thread arenas respect only this setting.
            glibc.mallopt(_M_TOP_PAD, 128 * _MB)
        try:
            yield
        finally:
            # Go back to the values that glibc settles on, since the rank may be a thread of the user's notebook.
            glibc.mallopt(_M_MMAP_THRESHOLD, 32 * _MB)
            glibc.mallopt(_M_TRIM_THRESHOLD, 64 * _MB)
            glibc.mallopt(_M_TOP_PAD, _MB // 8)
            glibc.malloc_trim(0)

    def peak_memory_mb(self) -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
