"""Which faster forms a device gets."""

from collections.abc import Callable
from typing import Any

from raynpu.accelerators.base import DTYPES, Accelerator
from raynpu.config.schema import Config
from raynpu.kernels.cpu import blocked_attention, convolutions, matmul, tiled_loss
from raynpu.kernels.interface import Kernels


def select_kernels(
    config: Config[Any, Any], accelerator: Accelerator, precision: str, warn: Callable[[str], None]
) -> Kernels:
    if accelerator.kind == "cpu":
        return cpu_kernels(precision)
    faults = kernel_faults(accelerator, precision) if config.npu.fused_ops else {}
    if not faults:
        return Kernels()
    from raynpu.kernels.npu import fused

    for name, fault in faults.items():
        if fault:
            warn(f"The fused {name} is switched off: {fault}.")
    return Kernels(**{name: fused.FUSED[name] for name, fault in faults.items() if not fault})


def kernel_faults(accelerator: Accelerator, precision: str) -> dict[str, str | None]:
    """For each fused operator that the chip has, how it differs from the plain form, or None."""
    if not accelerator.has_fused_operators:
        return {}
    from raynpu.kernels.npu import fused

    return fused.check(accelerator.device, DTYPES[precision])


def cpu_kernels(precision: str) -> Kernels:
    return Kernels(
        linear=matmul.linear if precision == "fp32" and matmul.onednn_is_faster() else None,
        causal_attention=blocked_attention.causal_attention,
        linear_cross_entropy=tiled_loss.linear_cross_entropy,
        upsampled_conv3x3=convolutions.upsampled_conv3x3,
    )
