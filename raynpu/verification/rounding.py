"""Measures how far rounding moves a result, by computing the reference again with that rounding."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raynpu.accelerators.base import DTYPES, Accelerator
from raynpu.distributed.torch_private import OperatorMode, map_tensors

# The allowed error is this many times the measured one, since a device rounds in other places than the reference does.
_MARGIN = 3
# Added to that, since a single number may be measured as exact by luck. In half precision it is one rounding.
_LEAST_ALLOWED = {"fp32": 2.0**-15, "bf16": 2.0**-8, "fp16": 2.0**-11}
# A trial moves fp32 inputs by up to this share. A long sum in another order acts like 32 roundings of its terms.
_FP32_NOISE = 2.0**-19
_MATRIX_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm"})
_CONVOLUTIONS = frozenset({"convolution", "convolution_backward"})
# The bits of an fp32 number that HF32 and TF32 drop.
_DROPPED_BITS = 2**13 - 1


def allowed_error(measured: float, precision: str) -> float:
    return _MARGIN * measured + _LEAST_ALLOWED[precision]


def relative_error(values: Tensor, reference: Tensor) -> float:
    """Returns the norm of the difference over the reference's norm, or for whole numbers the share that differs.

    Another shape counts as an error of 1, and so does a value that is finite on one side only.
    """
    if values.shape != reference.shape:
        return 1.0
    if reference.is_complex():
        return relative_error(torch.view_as_real(values.to(reference.dtype)), torch.view_as_real(reference))
    if not reference.is_floating_point():
        return int((values != reference).sum()) / max(reference.numel(), 1)
    values = values.float()
    reference = reference.float()
    is_finite = reference.isfinite()
    if not torch.equal(is_finite, values.isfinite()):
        return 1.0
    difference, size = (
        torch.linalg.vector_norm(each.where(is_finite, 0), dtype=torch.float64).item()
        for each in (values - reference, reference)
    )
    return difference / size if size else float(difference > 0)


def narrowed_products(accelerator: Accelerator) -> frozenset[str]:
    """Returns the fp32 operators that the device is set to compute in HF32 or TF32. Convolutions are by default."""
    if accelerator.kind == "npu":
        in_products = accelerator.module.matmul.allow_hf32
        in_convolutions = accelerator.module.conv.allow_hf32
    else:
        in_products = accelerator.kind == "cuda" and torch.backends.cuda.matmul.allow_tf32
        in_convolutions = accelerator.kind == "cuda" and torch.backends.cudnn.allow_tf32
    return frozenset([*(_MATRIX_PRODUCTS if in_products else ()), *(_CONVOLUTIONS if in_convolutions else ())])


class Arithmetic:
    """How one run of a module computes: in which precision and, in a trial, with which noise on its inputs.

    Args:
        precision: The precision of autocast.
        trial: The number of the trial that measures rounding, from 1. With 0 there is no noise.
        narrowed: What `narrowed_products` gave for the device whose rounding the trial imitates.
    """

    def __init__(self, precision: str, trial: int = 0, narrowed: frozenset[str] = frozenset()) -> None:
        self.precision = precision
        self.trial = trial
        self._narrowed = narrowed
        # NumPy's, since a draw of torch's would be taken for one of the model's.
        self._generator = np.random.default_rng(trial)

    def widened(self, values: Tensor) -> Tensor:
        """Returns a half-precision tensor of the device's in fp32, if this run is in fp32."""
        return values.float() if self.precision == "fp32" and _is_half(values) else values

    def perturbed(self, values: Tensor, is_gradient: bool = False) -> Tensor:
        """Returns a host tensor with this trial's noise."""
        if self.trial and values.dtype == torch.float32:
            # A whole number may be a mask or a position, which the code compares exactly.
            return values.where(values == values.round(), values * self._factors(values, _FP32_NOISE))
        # Otherwise all trials would round alike. A backward pass is linear in its gradient, so it amplifies no noise.
        if self.trial > 1 and is_gradient and _is_half(values):
            return (values * self._factors(values, torch.finfo(DTYPES[self.precision]).eps / 2)).to(values.dtype)
        return values

    def _factors(self, values: Tensor, noise: float) -> Tensor:
        uniform = torch.from_numpy(self._generator.random(values.numel(), dtype=np.float32)).view(values.shape)
        return uniform.mul_(2 * noise).add_(1 - noise)

    def on(self, accelerator: Accelerator) -> AbstractContextManager[object]:
        """Returns a context in which a trial on the CPU multiplies as a device does."""
        is_imitated = self.trial and accelerator.kind == "cpu" and (self.precision != "fp32" or self._narrowed)
        return _DeviceProducts(self._narrowed) if is_imitated else nullcontext()


class _DeviceProducts(OperatorMode):
    """Computes the CPU's matrix products and convolutions with a device's rounding."""

    def __init__(self, narrowed: frozenset[str]) -> None:
        super().__init__()
        self._narrowed = narrowed

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self._run(func.overloadpacket.__name__, func, args, kwargs or {})

    def _run(
        self, name: str, operator: Callable[..., Any], arguments: tuple[Any, ...], options: Mapping[str, Any]
    ) -> Any:
        if name not in _MATRIX_PRODUCTS and name not in _CONVOLUTIONS:
            return operator(*arguments, **options)
        dtype = arguments[0].dtype
        if not _is_half(arguments[0]):
            is_narrowed = name in self._narrowed and dtype == torch.float32
            return operator(*(map_tensors(_truncated, arguments) if is_narrowed else arguments), **options)
        # A device sums in fp32 and rounds once too. Most CPUs would take tens of times longer in half precision.
        if (out := options.get("out")) is not None:
            wide = operator(*map_tensors(Tensor.float, arguments), **{**options, "out": out.float()})
            return out.resize_(wide.shape).copy_(wide)
        return map_tensors(lambda result: result.to(dtype), operator(*map_tensors(Tensor.float, arguments), **options))


def _is_half(values: Tensor) -> bool:
    return values.dtype in (torch.bfloat16, torch.float16)


def _truncated(values: Tensor) -> Tensor:
    return (values.view(torch.int32) & ~_DROPPED_BITS).view(torch.float32)
