"""An Ascend NPU, through torch_npu."""

import os
import re
from contextlib import AbstractContextManager
from typing import ClassVar

from raynpu.accelerators.base import Accelerator
from raynpu.accelerators.npu import installation, smi
from raynpu.config.schema import EngineConfig, NpuConfig, ProfileConfig
from raynpu.errors import InputError

try:
    import torch_npu
except ImportError as error:
    raise InputError(
        f"cluster.device=npu needs torch_npu, which does not import here: {error}\n"
        "On a node that has CANN, install it from raynpu's checkout: pip install '.[npu]' -c constraints-npu.txt "
        "--extra-index-url https://download.pytorch.org/whl/cpu"
    ) from None

from raynpu.accelerators.npu import profiler

_FIRST_GENERATION = re.compile(r"Ascend910(A|B|ProA|ProB|PremiumA)")


class Npu(Accelerator):
    kind = "npu"
    # Huawei states no peak. The 910Bs' are from hicann/torchtitan-npu, and Atlas A3's is the figure in common use.
    peak_tflops: ClassVar[dict[str, float]] = {
        "910B1": 373.9,
        "910B2": 353.9,
        "910B3": 294.9,
        "910B4": 245.8,
        "910_93": 354,
    }

    def __init__(self, index: int, options: NpuConfig) -> None:
        super().__init__(index, options)
        self._options = options
        torch_npu.npu.set_compile_mode(jit_compile=options.jit_compile)

    @classmethod
    def count(cls) -> int:
        return int(torch_npu.npu.device_count())

    @property
    def compile_backend(self) -> str:
        if self._options.compile_backend == "inductor" and not installation.package("triton-ascend"):
            raise InputError(
                "engine.compile on an NPU needs Triton-Ascend: pip install triton-ascend\n"
                "npu.compile_backend=npu takes TorchAir instead, which is meant for inference and lacks attention."
            )
        return self._options.compile_backend

    @property
    def _saturates(self) -> bool:
        """First-generation chips clamp an overflow to the largest number instead of giving Inf."""
        return bool(_FIRST_GENERATION.fullmatch(self.chip))

    def default_precision(self) -> str:
        return "fp32" if self._saturates else super().default_precision()

    def precision(self, engine: EngineConfig) -> str:
        precision = super().precision(engine)
        if precision == "fp16" and engine.loss_scale == "dynamic" and self._saturates:
            raise InputError(
                f"{self.chip} saturates instead of overflowing, so a dynamic loss scale would grow without end.\n"
                "Set a static one, such as engine.loss_scale=1024."
            )
        return precision

    @property
    def has_fused_operators(self) -> bool:
        return not self._saturates

    def telemetry(self) -> dict[str, float]:
        mask = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
        return smi.telemetry([int(part) for part in mask.split(",")] if mask else list(range(self.count())))

    def profile(self, options: ProfileConfig, folder: str, name: str) -> AbstractContextManager[None]:  # type: ignore[override]
        return profiler.record(options, folder, name)
