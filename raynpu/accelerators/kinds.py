"""Facts about each kind of device, which the driver can use without opening a device."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from raynpu.config.environment import hidden_module


@dataclass(frozen=True)
class Kind:
    """A kind of device: its Ray resource, its collective backend, and the variable that masks its devices."""

    resource: str
    backend: str
    visible_devices: str | None


# In the order in which `device: auto` prefers them.
KINDS = {
    "npu": Kind("NPU", "hccl", "ASCEND_RT_VISIBLE_DEVICES"),
    "cuda": Kind("GPU", "nccl", "CUDA_VISIBLE_DEVICES"),
    "cpu": Kind("CPU", "gloo", None),
}


@contextmanager
def without_torch_npu() -> Iterator[None]:
    """Keeps torch and transformers from loading torch_npu, which fails on a head node that has no CANN."""
    if "torch_npu" in sys.modules:
        yield
        return
    autoload = os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD")
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    try:
        with hidden_module("torch_npu"):
            yield
    finally:
        del os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"]
        if autoload is not None:
            os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = autoload
