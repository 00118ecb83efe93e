"""Checks a device's fused operators against their plain references on the CPU, before they are used.

The reference runs on the CPU because on the device it may reach the same kernel, as torch_npu's SDPA does.
"""

from collections.abc import Callable, Mapping
from itertools import accumulate

import torch
from torch import Tensor

from raynpu.kernels import plain

# The largest error, relative to the result's norm. Rounding stays several times below it.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}

Operator = Callable[..., Tensor | tuple[Tensor, Tensor]]


def find_faults(forms: Mapping[str, Operator], device: torch.device, dtype: torch.dtype) -> dict[str, str | None]:
    """Returns for each operator how it differs from its reference, or None if it matches."""
    cases = _cases(device, dtype)
    faults = {}
    for name, form in forms.items():
        found = (_fault(form, getattr(plain, name), arguments, TOLERANCES[dtype]) for arguments in cases[name])
        faults[name] = next(filter(None, found), None)
    return faults


def _cases(device: torch.device, dtype: torch.dtype) -> dict[str, list[tuple[object, ...]]]:
    """Returns the test arguments for each operator."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()

    def attention(key_heads: int, window: int | None) -> tuple[object, ...]:
        ends = (19, 20, 160)
        return random(160, 4, 64), random(160, key_heads, 64), random(160, key_heads, 64), ends, 0.1, window, 0.0

    def by_heads(heads: int) -> Tensor:
        return random(2, 48, heads, 64).transpose(1, 2)

    def grouped(*counts: int) -> tuple[object, ...]:
        return random(sum(counts), 128), random(len(counts), 64, 128), torch.tensor(counts).to(device)

    def choices(per_token: int) -> Tensor:
        return torch.rand(48, 8, generator=generator).topk(per_token).indices.to(device)

    def places(count: int) -> Tensor:
        return torch.randperm(count, generator=generator).to(device, torch.int32)

    def shares(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator).to(device).requires_grad_()

    def delta_rule() -> tuple[Tensor, ...]:
        # The state fades so slowly that one which outlives its document shows in half precision.
        decay = (-shares(2, 96, 2) / 50).detach().requires_grad_()
        rate = shares(2, 96, 2).detach().to(dtype).requires_grad_()
        return random(2, 96, 1, 128), random(2, 96, 1, 128), random(2, 96, 2, 128), decay, rate

    lengths = (19, 1, 76, 70, 26)
    positions = torch.cat([torch.arange(length) for length in lengths]).view(2, 96).to(device)
    documents = [(positions, tuple(accumulate(lengths))), (None, None)]
    angles = random(1, 1, 32, 128).detach().float()
    return {
        "rms_norm": [(random(2, 32, 256), random(256), 1e-5)],
        "rotary": [(random(2, 32, 4, 128).transpose(1, 2), angles.cos().to(dtype), angles.sin().to(dtype))],
        "swiglu": [(random(2, 32, 512),)],
        "geglu": [(random(2, 32, 512),)],
        "cross_entropy": [(random(64, 512), torch.randint(512, (64,), generator=generator).to(device))],
        "linear": [(random(2, 32, 128), random(64, 128), None)],
        "causal_attention": [(by_heads(4), by_heads(key_heads), by_heads(key_heads), 0.1) for key_heads in (4, 2)],
        # The window is so short that one token more or less shows in half precision.
        "varlen_attention": [attention(4, None), attention(2, None), attention(2, 3)],
        "grouped_linear": [grouped(0, 37, 1, 0, 58, 0), grouped(1)],
        "permute": [(random(48, 128), choices(3)), (random(48, 128), choices(1))],
        "unpermute": [(random(144, 128), places(144), shares(48, 3)), (random(48, 128), places(48), None)],
        "short_convolution": [(random(2, 96, 128), shares(128, 4), *each) for each in documents],
        "gated_delta_rule": [(*delta_rule(), *each) for each in documents],
    }


def _fault(form: Operator, reference: Operator, arguments: tuple[object, ...], tolerance: float) -> str | None:
    """Compares the result and the gradients for one set of arguments. Describes the first difference, if any."""
    expected, expected_places = _forward_and_backward(reference, tuple(map(_on_the_cpu, arguments)))
    try:
        actual, places = _forward_and_backward(form, arguments)
    except Exception as error:  # Triton's compiler and an optional package raise errors of their own kinds.
        return f"it fails with {(str(error).strip() or repr(error)).splitlines()[0]}"
    # Exactly, since a fused `permute` may be followed by a plain `unpermute`.
    if places != expected_places:
        return "it gives its rows other places than the plain one does"
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        error_share = ((got - wanted).norm() / wanted.norm()).item() if got.shape == wanted.shape else float("inf")
        if not error_share <= tolerance:
            return f"its {'backward' if index else 'forward'} pass differs from the plain one by {error_share:.2%}"
    return None


def _on_the_cpu(value: object) -> object:
    """Copies a tensor to the CPU, with floats in fp32, which a CPU computes far faster than half precision."""
    if not isinstance(value, Tensor):
        return value
    copy = value.detach().cpu()
    return (copy.float() if copy.is_floating_point() else copy).requires_grad_(value.requires_grad)


def _forward_and_backward(operator: Operator, arguments: tuple[object, ...]) -> tuple[list[Tensor], list[int]]:
    """Returns the operator's result followed by its gradients, and the row indices that `permute` also returns."""
    returned = operator(*arguments)
    result, places = (
        (returned[0].float(), returned[1].tolist()) if isinstance(returned, tuple) else (returned.float(), [])
    )
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result.device)
    inputs = [value for value in arguments if isinstance(value, Tensor) and value.requires_grad]
    return [value.detach().float().cpu() for value in (result, *torch.autograd.grad(result, inputs, upstream))], places
