"""Selects the kernels that a device uses."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import fields, replace
from typing import Any

import torch

from raynpu.accelerators.base import DTYPES, Accelerator
from raynpu.config.schema import Config
from raynpu.distributed.world import World
from raynpu.errors import RunFailed
from raynpu.kernels import flash_linear, plain
from raynpu.kernels.checking import Operator, find_faults
from raynpu.kernels.cpu import blocked_attention, convolutions, matmul, tiled_loss
from raynpu.kernels.interface import Kernels
from raynpu.kernels.switch import switchable


def select_kernels(
    config: Config,
    accelerator: Accelerator,
    precision: str,
    warn: Callable[[str], None],
    wanted: Collection[str] | None = None,
) -> Kernels:
    """Returns the kernels for this device, and warns of each fused operator that fails its check.

    Of an accelerator's fused operators, only those in `wanted` are checked and selected, or by default all.
    """
    if accelerator.kind == "cpu":
        return cpu_kernels(precision)
    forms, faults = tried_kernels(config, accelerator, precision, wanted)
    faulty = {name: fault for name, fault in faults.items() if fault}
    for name, fault in _faults_on(accelerator, {name: getattr(plain, name) for name in faulty}, precision).items():
        if fault:
            raise RunFailed(
                f"This {accelerator.chip} cannot compute {name}. The fused form is unusable, since {faulty[name]}, "
                "and so is the plain one. `raynpu selftest --acceptance` shows whether that holds for all devices."
            )
        warn(f"The fused {name} is switched off: {faulty[name]}.")
    return Kernels(**{name: switchable(name, forms[name]) for name, fault in faults.items() if not fault})


def tried_kernels(
    config: Config, accelerator: Accelerator, precision: str, wanted: Collection[str] | None
) -> tuple[dict[str, Any], dict[str, str | None]]:
    """Returns the accelerator's fused operators that the config allows, and each one's fault in its check, or None."""
    if accelerator.kind == "npu" and not config.npu.fused_ops:
        return {}, {}
    forms = {
        name: form
        for name, form in _fused_kernels(accelerator, precision).items()
        if name not in config.engine.disabled_kernels and (wanted is None or name in wanted)
    }
    return forms, _faults_on(accelerator, forms, precision)


def intersect_across_ranks(own: Kernels, world: World, warn: Callable[[str], None]) -> Kernels:
    """Keeps only the kernels that every rank has selected, so that all round alike. Every rank must call this."""
    names = [field.name for field in fields(Kernels)]
    counts = world.sum_on_host(torch.tensor([name in own.names() for name in names])).tolist()
    lacking = {name: world.size - count for name, count in zip(names, counts, strict=True) if 0 < count < world.size}
    for name, ranks in lacking.items() if world.rank == 0 else ():
        warn(f"No rank uses the fused {name}, since {ranks} of the {world.size} cannot.")
    return replace(own, **dict.fromkeys(lacking))


def kernel_faults(accelerator: Accelerator, precision: str) -> dict[str, str | None]:
    """Returns for each fused operator of the chip how it differs from its reference, or None if it matches."""
    return _faults_on(accelerator, _fused_kernels(accelerator, precision), precision)


def _faults_on(accelerator: Accelerator, forms: Mapping[str, Operator], precision: str) -> dict[str, str | None]:
    if not forms:
        return {}
    with accelerator.tolerating_refused_operators():
        return find_faults(forms, accelerator.device, DTYPES[precision])


def _fused_kernels(accelerator: Accelerator, precision: str) -> dict[str, Any]:
    if accelerator.kind == "cuda":
        from raynpu.kernels.cuda import fused as on_gpu

        own = on_gpu.FUSED if on_gpu.is_available(accelerator.device, DTYPES[precision]) else {}
        return own | flash_linear.installed_kernels()
    if accelerator.has_fused_operators:
        from raynpu.kernels.npu import fused as on_npu

        return on_npu.FUSED | flash_linear.installed_kernels()
    return {}


def cpu_kernels(precision: str) -> Kernels:
    return Kernels(
        linear=matmul.linear if precision == "fp32" and matmul.onednn_is_faster() else None,
        causal_attention=blocked_attention.causal_attention,
        linear_cross_entropy=tiled_loss.linear_cross_entropy,
        upsampled_conv3x3=convolutions.upsampled_conv3x3,
    )
