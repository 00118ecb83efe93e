"""NVIDIA GPUs."""

from typing import ClassVar

import torch

from raynpu.accelerators.base import Accelerator


class Cuda(Accelerator):
    kind = "cuda"
    peak_tflops: ClassVar[dict[str, float]] = {"H100 80GB HBM3": 989, "H100 PCIe": 756, "A100": 312}

    @classmethod
    def count(cls) -> int:
        return torch.cuda.device_count()

    def has_bf16(self) -> bool:
        return torch.cuda.is_bf16_supported(including_emulation=False)
