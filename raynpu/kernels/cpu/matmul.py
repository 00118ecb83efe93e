"""Matrix products in fp32 through oneDNN, on the CPUs where that is faster.

torch gives them to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN, which torch also includes, uses it.
The choice goes by the processor and the shapes, never by timing, so that a resumed run rounds as it did before.
"""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raynpu.distributed.torch_private import onednn_linear

# Below this many multiplications, the overhead of calling oneDNN outweighs its gain.
_MIN_MULTIPLICATIONS = 1 << 21


@cache
def onednn_is_faster() -> bool:
    has_both = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_both and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def is_plain_fp32(*tensors: Tensor) -> bool:
    """Returns whether operations on the tensors run eagerly on a CPU in fp32: not sharded, autocast or compiled."""
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    return all(type(t) in (Tensor, nn.Parameter) and t.is_cpu and t.dtype == torch.float32 for t in tensors)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `left @ right + bias` for two matrices, outside autograd."""
    if not _suits_onednn(left, right):
        return left @ right if bias is None else torch.addmm(bias, left, right)
    # oneDNN copies a transposed left side, and reads the right side as it lies.
    if bias is None and not left.is_contiguous() and right.shape[1] < len(left):
        return _by_onednn(right.T, left.T, None).T
    return _by_onednn(left, right, bias)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to `total` in place."""
    if _suits_onednn(left, right):
        total += product(left, right)
    else:
        total.addmm_(left, right)


def linear(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _suits_onednn(values, weight.T):
        return functional.linear(values, weight, bias)
    return _Linear.apply(values.flatten(0, -2), weight, bias).unflatten(0, values.shape[:-1])


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return is_plain_fp32(left, right) and left.numel() * right.shape[1] >= _MIN_MULTIPLICATIONS and onednn_is_faster()


def _by_onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    # With gaps between its rows, a weight would go to oneDNN's reference kernel.
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    return onednn_linear(left, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(values, weight)
        return product(values, weight.T, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        values, weight = ctx.saved_tensors
        needs_values, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            product(upstream, weight) if needs_values else None,
            product(upstream.T, values) if needs_weight else None,
            upstream.sum(0) if needs_bias else None,
        )
