"""RMS norm, rotary embedding, SwiGLU and GeGLU. Each computes in float32 and rounds once."""

import torch

from ..npu import is_jit_compile_false
from .checks import require, require_one_float_dtype, require_second_generation


def rms_norm(input, gamma, epsilon=1e-6):
    require_one_float_dtype("npu_rms_norm", input, gamma)
    require(2 <= input.dim() <= 8, "npu_rms_norm: input must have 2 to 8 dimensions")
    require(input.shape[-gamma.dim() :] == gamma.shape, "npu_rms_norm: gamma must match the last dimensions of input")
    values = input.float()
    normalized_dims = list(range(-gamma.dim(), 0))
    inverse_rms = torch.rsqrt(values.square().mean(normalized_dims, keepdim=True) + epsilon)
    return (values * inverse_rms * gamma.float()).to(input.dtype), inverse_rms.detach()


def swiglu(input, dim=-1):
    require_second_generation("npu_swiglu")
    require_one_float_dtype("npu_swiglu", input)
    require(1 <= input.dim() <= 8, "npu_swiglu: input must have 1 to 8 dimensions")
    require(input.size(dim) % 2 == 0, "npu_swiglu: the size of the split dimension must be even")
    gate, values = input.float().chunk(2, dim)
    return (torch.nn.functional.silu(gate) * values).to(input.dtype)


def geglu(input, dim=-1, approximate=1, activate_left=False):
    require_one_float_dtype("npu_geglu", input)
    require(input.size(dim) % 2 == 0, "npu_geglu: the size of the split dimension must be even")
    require(approximate in (0, 1), "npu_geglu: approximate must be 0 or 1")
    left, right = input.float().chunk(2, dim)
    gate, values = (left, right) if activate_left else (right, left)
    activated = torch.nn.functional.gelu(gate, approximate="tanh" if approximate else "none")
    return (activated * values).to(input.dtype), activated.detach().to(input.dtype)


def rotary_mul(input, r1, r2, rotary_mode="half", rotate=None):
    _check_rotary(input, r1, r2, rotary_mode)
    values = input.float()
    if rotate is not None:
        rotated = values @ rotate.detach().float()
    elif rotary_mode == "half":
        first, second = values.chunk(2, -1)
        rotated = torch.cat((-second, first), -1)
    else:
        rotated = torch.stack((-values[..., 1::2], values[..., ::2]), -1).flatten(-2)
    return (values * r1.float() + rotated * r2.float()).to(input.dtype)


def _check_rotary(input, cosine, sine, mode):
    require_one_float_dtype("npu_rotary_mul", input, cosine, sine)
    require(mode in ("half", "interleave"), "npu_rotary_mul: rotary_mode must be 'half' or 'interleave'")
    require(input.dim() == cosine.dim() == sine.dim() == 4, "npu_rotary_mul: input, r1 and r2 must be 4-dimensional")
    require(cosine.shape == sine.shape, "npu_rotary_mul: r1 and r2 must have the same shape")
    head_size = input.size(-1)
    require(head_size % 2 == 0 and head_size < 896, "npu_rotary_mul: the head dimension must be even and below 896")
    require(input.size(0) < 1000, "npu_rotary_mul: the batch must be below 1000")
    broadcasts = all(size in (1, full) for size, full in zip(cosine.shape, input.shape, strict=True))
    require(broadcasts and cosine.size(-1) == head_size, "npu_rotary_mul: r1 and r2 do not broadcast to input")
    if mode == "interleave":
        varying_dims = sum(size != 1 for size in cosine.shape[:3])
        require(varying_dims <= 1, "npu_rotary_mul: in interleave mode r1 and r2 may vary by position only")
    if not is_jit_compile_false():
        require(mode == "half" and head_size == 128, "npu_rotary_mul: jit_compile needs half mode and heads of 128")
