"""The host's cores as a device."""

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


class _Instant:
    def __init__(self) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """Work on the CPU has ended by the time that its call returns."""

    def elapsed_time(self, later: _Instant) -> float:
        return (later._time - self._time) * 1000


class Cpu(Accelerator):
    kind = "cpu"

    def __init__(self, index: int, options: NpuConfig) -> None:
        self.device = torch.device("cpu")

    @classmethod
    def count(cls) -> int:
        return 1

    def bind_thread(self) -> None:
        """Every thread has the CPU."""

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

    def mark(self) -> _Instant:
        return _Instant()

    @contextmanager
    def allocating(self, favour_memory: bool) -> Iterator[None]:
        """Left alone, glibc hands a step's activations back to the kernel, and the next step faults them in again."""
        if platform.libc_ver()[0] != "glibc":
            yield
            return
        glibc = ctypes.CDLL(None)
        # Gathered weights would leave the heap full of holes.
        glibc.mallopt(_M_MMAP_THRESHOLD, _MB if favour_memory else 32 * _MB)
        if not favour_memory:
            glibc.mallopt(_M_TRIM_THRESHOLD, 1024 * _MB)
            # A thread's own heaps heed only this one.
            glibc.mallopt(_M_TOP_PAD, 128 * _MB)
        try:
            yield
        finally:
            # The rank may be a thread of the user's notebook. These are the values that glibc settles on.
            glibc.mallopt(_M_MMAP_THRESHOLD, 32 * _MB)
            glibc.mallopt(_M_TRIM_THRESHOLD, 64 * _MB)
            glibc.mallopt(_M_TOP_PAD, _MB // 8)
            glibc.malloc_trim(0)

    def peak_memory_mb(self) -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
