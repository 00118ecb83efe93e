"""The host's cores as a device."""

from __future__ import annotations

import ctypes
import platform
import resource
import sys
import time

import torch

from raynpu.accelerators.base import Accelerator
from raynpu.config.schema import NpuConfig

_M_MMAP_THRESHOLD = -3


class _Instant:
    def __init__(self) -> None:
        self._time = time.perf_counter()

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

    def favour_memory(self) -> None:
        # glibc would keep freed tensors of up to 32 MB in its heap, where gathered weights leave it full of holes.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)

    def peak_memory_mb(self) -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
