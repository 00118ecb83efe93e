"""Ascend's fused operators. Each is used only after it has matched the plain form on this device."""

from collections.abc import Callable
from typing import Any

import torch
import torch_npu
from torch import Tensor

from raynpu.kernels import plain

# The largest error, relative to the result's norm. Rounding stays several times below it.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
# The operators' limits, from op-plugin's documents. Rotary's second holds for the batch and for the heads.
_WIDEST_ROTARY, _LARGEST_ROTARY_AXIS = 894, 999
_MOST_LOSS_ROWS = 200_000


def rms_norm(values: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch_npu.npu_rms_norm(values, weight.to(values.dtype), epsilon=eps)[0]


def rotary(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = values.shape[-1]
    is_too_large = width > _WIDEST_ROTARY or max(values.shape[:2]) > _LARGEST_ROTARY_AXIS
    # Compiled just in time, the operator takes one head width only.
    if is_too_large or (width != 128 and not torch_npu.npu.is_jit_compile_false()):
        return plain.rotary(values, cos, sin)
    return torch_npu.npu_rotary_mul(values, cos.to(values.dtype), sin.to(values.dtype), rotary_mode="half")


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return torch_npu.npu_swiglu(torch.cat([gate, up], dim=-1), dim=-1)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    if len(targets) > _MOST_LOSS_ROWS:
        parts = zip(logits.split(_MOST_LOSS_ROWS), targets.split(_MOST_LOSS_ROWS), strict=True)
        return torch.cat([cross_entropy(*part) for part in parts])
    # The loss comes back in the logits' type, and half precision is too coarse for it.
    return torch_npu.npu_cross_entropy_loss(logits.float(), targets, reduction="none")[0]


FUSED: dict[str, Any] = {"rms_norm": rms_norm, "rotary": rotary, "swiglu": swiglu, "cross_entropy": cross_entropy}


def check(device: torch.device, dtype: torch.dtype) -> dict[str, str | None]:
    """For each operator, how it differs from the plain form, or None."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()

    angles = random(1, 1, 32, 128).detach().float()
    arguments = {
        "rms_norm": (random(2, 32, 256), random(256), 1e-5),
        "rotary": (random(2, 32, 4, 128).transpose(1, 2), angles.cos().to(dtype), angles.sin().to(dtype)),
        "swiglu": (random(2, 32, 256), random(2, 32, 256)),
        "cross_entropy": (random(64, 512), torch.randint(512, (64,), generator=generator).to(device)),
    }
    return {name: _fault(name, values, TOLERANCES[dtype]) for name, values in arguments.items()}


def _fault(name: str, arguments: tuple[Any, ...], tolerance: float) -> str | None:
    expected = _forward_and_backward(getattr(plain, name), arguments)
    try:
        actual = _forward_and_backward(FUSED[name], arguments)
    except (RuntimeError, AttributeError, TypeError) as error:
        return f"it fails with {str(error).strip().splitlines()[0]}"
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        error_share = ((got - wanted).norm() / wanted.norm()).item() if got.shape == wanted.shape else float("inf")
        if not error_share <= tolerance:
            return f"its {'backward' if index else 'forward'} pass differs from the plain one by {error_share:.2%}"
    return None


def _forward_and_backward(operator: Callable[..., Tensor], arguments: tuple[Any, ...]) -> list[Tensor]:
    result = operator(*arguments).float()
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result.device)
    inputs = [value for value in arguments if isinstance(value, Tensor) and value.requires_grad]
    return [value.detach().float().cpu() for value in (result, *torch.autograd.grad(result, inputs, upstream))]
