"""Checks the matrix products and convolutions of a pass, each on the very inputs that the device had.

Every product is computed twice, which shows a device that errs now and then. The first of each shape is also computed
in part on the CPU, which shows one that errs always. Neither needs a second copy of the model.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from raynpu.distributed.torch_private import OperatorMode

# torch_npu implements `linear` and `matmul` itself. Elsewhere they arrive here as `mm`, `addmm` or `bmm`.
_ON_CPU = {"aten::mm", "aten::addmm", "aten::bmm", "aten::matmul", "aten::linear", "aten::convolution"}
_BACKWARD = {"aten::matmul_backward", "aten::linear_backward", "aten::convolution_backward"}
_PRODUCTS = _ON_CPU | _BACKWARD | {"aten::baddbmm", "aten::_grouped_mm", "npu::npu_grouped_matmul"}
# How many products the CPU computes, and how many rows and columns of each.
_MOST_ON_CPU = 64
_SIDE = 128
# Two runs may add in another order, which changes a result in fp32 by far less than this.
_REPEAT_TOLERANCE = 1e-4
# A device may round the factors of an fp32 product to 11 bits (TF32 or HF32), which the CPU does not.
_CPU_TOLERANCE = 4e-3


class ProductCheck(OperatorMode):
    """Checks the products that run while it is entered. `fault` and `bias` then give the findings."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        # For each product: its name and dtype, its largest element, and the largest difference between its two runs.
        self._repeats: list[tuple[str, torch.dtype, Tensor, Tensor]] = []
        self._seen: set[str] = set()
        self._biases: list[float] = []
        self._cpu_fault: str | None = None

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        # A DTensor first turns the call into one on its local part, which then arrives here.
        if any(kind not in (Tensor, nn.Parameter) for kind in types):
            return NotImplemented
        keywords = kwargs or {}
        returned = func(*args, **keywords)
        if func.name() in _PRODUCTS and (result := _first(returned)) is not None and self._can_check(result, args):
            shapes = " and ".join(str(list(each.shape)) for each in args if isinstance(each, Tensor))
            name = f"{func.name().partition('::')[2]} of {shapes}"
            difference = result - _first(func(*args, **keywords))
            self._repeats.append((name, result.dtype, _largest(result), _largest(difference)))
            if func.name() in _ON_CPU and name not in self._seen and len(self._seen) < _MOST_ON_CPU and not keywords:
                self._seen.add(name)
                self._compare_with_cpu(name, func, args, result)
        return returned

    @property
    def bias(self) -> float:
        """The typical share by which this device's products are too large or too small, beside the CPU's."""
        return statistics.median(map(abs, self._biases)) if self._biases else 0.0

    def fault(self) -> str | None:
        """Describes the first product that the device got wrong beyond doubt, if there is one."""
        if self._cpu_fault or not self._repeats:
            return self._cpu_fault
        values = torch.stack([value.float() for repeat in self._repeats for value in repeat[2:]]).view(-1, 2).tolist()
        for (name, dtype, *_), (largest, difference) in zip(self._repeats, values, strict=True):
            # In fp16 one run may just overflow, and the other not.
            if not math.isfinite(largest) or (dtype == torch.float16 and not math.isfinite(difference)):
                continue
            if not difference <= max(2 * torch.finfo(dtype).eps, _REPEAT_TOLERANCE) * largest:
                return f"it computed the same {name} twice, with results that differ by {_share(difference, largest)}"
        return None

    def _can_check(self, result: Tensor, args: Sequence[Any]) -> bool:
        is_dense = all(each.layout == torch.strided for each in (result, *args) if isinstance(each, Tensor))
        return (
            is_dense and result.device.type == self._device.type and result.is_floating_point() and result.numel() > 0
        )

    def _compare_with_cpu(self, name: str, func: Callable[..., Tensor], args: Sequence[Any], result: Tensor) -> None:
        if (part := _part_of(name.partition(" ")[0], args, result)) is None:
            return
        operands = [each.cpu().float() if isinstance(each, Tensor) else each for each in part[0]]
        expected = func(*operands).double()
        # Rounding errors grow with the terms of a sum, which may be far larger than the sum itself.
        terms = func(*(each.square() if isinstance(each, Tensor) else each for each in operands)).double()
        limits = torch.finfo(result.dtype)
        scale = float(torch.maximum(expected.abs().max(), terms.max().sqrt()))
        # In fp16, smaller values have lost digits, and larger ones may have overflowed.
        if not math.isfinite(scale) or not 1024 * limits.tiny < scale < limits.max / 4:
            return
        difference = part[1].cpu().double() - expected
        error = float(difference.abs().max())
        energy = float(torch.maximum(expected.square().sum(), terms.sum()))
        bias = float((difference * expected).sum()) / energy
        rounding = limits.eps * float(expected.square().norm()) / energy
        if not error <= max(4 * limits.eps, _CPU_TOLERANCE) * scale or abs(bias) > _CPU_TOLERANCE + rounding:
            self._cpu_fault = self._cpu_fault or f"its {name} differs from the CPU's by {_share(error, scale)}"
        self._biases.append(bias)


def _part_of(operator: str, args: Sequence[Any], result: Tensor) -> tuple[list[Any], Tensor] | None:
    """Returns smaller arguments for the operator, and the part of `result` that they give. None for a vector."""
    if operator == "convolution":
        return [args[0][:1], *args[1:]], result[:1]
    *bias, left, right = args[:3] if operator == "addmm" else args[:2]
    if min(left.ndim, right.ndim) < 2:
        return None
    # Odd strides reach every tile of the result, and so every core of the device.
    rows, columns = (slice(None, None, size // _SIDE | 1) for size in result.shape[-2:])
    part = result[..., rows, columns]
    if operator == "linear":
        return [left[..., rows, :], right[columns], *(each[columns] for each in args[2:] if each is not None)], part
    return [*(each.expand_as(result)[rows, columns] for each in bias), left[..., rows, :], right[..., columns]], part


def _first(returned: Tensor | Sequence[Tensor]) -> Tensor:
    """Returns an operator's first result. Of a backward pass that is the input's gradient, or None without one."""
    return returned if isinstance(returned, Tensor) else returned[0]


def _largest(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, math.inf)


def _share(error: float, scale: float) -> str:
    return f"{error / scale:.2%}" if math.isfinite(error) and scale else "a value that is not finite"
