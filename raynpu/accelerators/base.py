"""The interface that training needs from a device."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

import torch

from raynpu.accelerators.kinds import KINDS
from raynpu.config.schema import EngineConfig, NpuConfig, ProfileConfig
from raynpu.errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class NoTrace(Exception):
    """Raised when the profiler ends without a trace. Any files that it left in its folder are worth keeping."""


class Accelerator(ABC):
    """One device of a rank. Constructing it makes that device the current one of the calling thread."""

    kind: ClassVar[str]
    # Dense half-precision TFLOPS, keyed by a substring of the chip's name. The first match counts.
    peak_tflops: ClassVar[dict[str, float]] = {}

    def __init__(self, index: int, options: NpuConfig) -> None:
        count = self.count()
        if index >= count:
            variable = KINDS[self.kind].visible_devices or ""
            mask = f" with {variable}={os.environ[variable]}" if variable in os.environ else ""
            raise InputError(f"cluster.device={self.kind} needs device {index}, and torch sees {count}{mask}.")
        self.device = torch.device(self.kind, index)
        self.bind_thread()

    @classmethod
    @abstractmethod
    def count(cls) -> int:
        """Returns the number of devices that this process can use."""

    def bind_thread(self) -> None:
        """Makes this the calling thread's current device. Otherwise the thread opens the node's first device."""
        self.module.set_device(self.device)

    @property
    def module(self) -> Any:
        """Returns torch's module for this kind of device, such as `torch.npu`."""
        return getattr(torch, self.kind)

    @property
    def backend(self) -> str:
        return KINDS[self.kind].backend

    @property
    def compile_backend(self) -> str:
        return "inductor"

    @property
    def chip(self) -> str:
        return str(self.module.get_device_name(self.device.index))

    def has_bf16(self) -> bool:
        return bool(self.module.is_bf16_supported())

    def default_precision(self) -> str:
        return "bf16" if self.has_bf16() else "fp16"

    def precision(self, engine: EngineConfig) -> str:
        """Returns `engine.precision` with `auto` resolved. Raises InputError if the chip cannot train in it."""
        if engine.precision == "bf16" and not self.has_bf16():
            raise InputError(f"engine.precision=bf16: {self.chip} has no bf16. Use fp16 or fp32.")
        return self.default_precision() if engine.precision == "auto" else engine.precision

    def known_peak_tflops(self, precision: str) -> float | None:
        """Returns the chip's peak half-precision TFLOPS, or None for fp32 or an unlisted chip."""
        matches = (peak for name, peak in self.peak_tflops.items() if name in self.chip)
        return None if precision == "fp32" else next(matches, None)

    def autocast(self, precision: str) -> AbstractContextManager[object]:
        enabled = precision != "fp32"
        return torch.autocast(self.kind, DTYPES[precision] if enabled else torch.bfloat16, enabled=enabled)

    @property
    def has_fused_operators(self) -> bool:
        """Returns whether the chip runs the fused operators in `kernels.npu`."""
        return False

    @contextmanager
    def tolerating_refused_operators(self) -> Iterator[None]:
        """Returns a context in which the runtime may refuse an operator without disabling the device."""
        yield

    def seed(self, seed: int) -> None:
        # torch.manual_seed also queues work for every other kind of device, which costs a millisecond.
        torch.default_generator.manual_seed(seed)
        self.module.manual_seed(seed)

    def to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.pinned(tensor).to(self.device, non_blocking=True)

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory()

    def host_buffer(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        """Returns an uninitialised host tensor for copies from the device, in pinned memory where that exists."""
        return torch.empty(size, dtype=dtype, pin_memory=True)

    def mark(self) -> Any:
        """Records an event in the device's stream. The result has `query`, `synchronize` and `elapsed_time`."""
        event = self.module.Event(enable_timing=True)
        event.record()
        return event

    def synchronize(self) -> None:
        self.module.synchronize()

    @contextmanager
    def tuned_allocator(self, favour_memory: bool) -> Iterator[None]:
        """Tunes the memory allocator for a run. `favour_memory` prefers low memory use to speed."""
        yield

    def peak_memory_mb(self) -> float:
        return float(self.module.max_memory_allocated() / 2**20)

    def telemetry(self) -> dict[str, float]:
        """Returns the readings of the node's chips that MLflow cannot take itself."""
        return {}

    @contextmanager
    def profile(self, options: ProfileConfig, folder: str, name: str) -> Iterator[None]:
        """Profiles the enclosed code, and writes a trace called `name` into `folder`."""
        with torch.profiler.profile(
            record_shapes=options.shapes,
            profile_memory=options.memory,
            with_stack=options.stacks,
            with_flops=options.flops,
            with_modules=options.modules,
            acc_events=True,
        ) as profiler:
            yield
        profiler.export_chrome_trace(os.path.join(folder, f"{name}.trace.json"))
