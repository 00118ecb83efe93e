"""NVIDIA GPUs."""

from typing import ClassVar

import torch

from raynpu.accelerators.base import Accelerator


class Cuda(Accelerator):
    kind = "cuda"
    # These are half of the sparse rates in NVIDIA's data sheets. The H20 has no public sheet; its rate is from verl.
    peak_tflops: ClassVar[dict[str, float]] = {
        **dict.fromkeys(["H100 PCIe", "H800 PCIe"], 756),
        **dict.fromkeys(["H100 NVL", "H200 NVL", "H800 NVL"], 835),
        **dict.fromkeys(["H100 80GB HBM3", "H200", "H800"], 989),
        "H20": 148,
        **dict.fromkeys(["A100", "A800"], 312),
    }

    @classmethod
    def count(cls) -> int:
        return torch.cuda.device_count()

    def has_bf16(self) -> bool:
        return torch.cuda.is_bf16_supported(including_emulation=False)
