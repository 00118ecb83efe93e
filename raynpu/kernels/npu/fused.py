"""Ascend's fused operators. Each is used only after it has matched its reference in `plain` on this device."""

from functools import cache
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.distributed.tensor import DTensor

from raynpu.kernels import plain
from raynpu.kernels.autocast import cast_like_autocast
from raynpu.kernels.checking import Operator
from raynpu.kernels.npu import experts
from raynpu.kernels.varlen import Ends, attend_in_groups, lengths_of

# The operators' limits, from op-plugin's documents. The rotary axis limit holds for the batch and for the heads.
_MAX_ROTARY_WIDTH = 894
_MAX_ROTARY_AXIS = 999
_MAX_LOSS_ROWS = 200_000
# The attention's limits for one call. The documents say "1K" and "1M", and these are the smaller readings.
# Past its 256 heads there is nothing to fall back to, since torch_npu's SDPA calls the same operator.
_MAX_DOCUMENTS = 1000
_MAX_TOKENS = 1_000_000
_MAX_HEAD_WIDTH = 768
# Its sparse modes, the side of the mask that they take, and its default for `pre_tockens`.
_CAUSAL = 3
_BAND = 4
_MASK_SIDE = 2048
_UNLIMITED = 2**31 - 1


def rms_norm(values: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch_npu.npu_rms_norm(values, weight.to(values.dtype), epsilon=eps)[0]


def rotary(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = values.shape[-1]
    is_too_large = width > _MAX_ROTARY_WIDTH or max(values.shape[:2]) > _MAX_ROTARY_AXIS
    # Compiled just in time, the operator takes one head width only.
    if is_too_large or (width != 128 and not torch_npu.npu.is_jit_compile_false()):
        return plain.rotary(values, cos, sin)
    # In memory the tokens come before the heads, and the operator would copy any other order.
    values, cos, sin = (each.to(values.dtype).transpose(1, 2) for each in (values, cos, sin))
    rotate = _rotate if cos.requires_grad or sin.requires_grad else _FixedRotation.apply
    return rotate(values, cos, sin).transpose(1, 2)


def _rotate(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch_npu.npu_rotary_mul(values, cos, sin, rotary_mode="half")


class _FixedRotation(torch.autograd.Function):
    """The rotary embedding for angles that need no gradient.

    The operator's own backward pass saves its input, which only the angles' gradients need.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(values, cos, sin)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        # The second argument stands in for the input, of which only the dtype matters here.
        return torch.ops.npu.npu_rotary_mul_backward(upstream, upstream, cos, sin, "half")[0], None, None


def swiglu(gate_and_up: Tensor) -> Tensor:
    return torch_npu.npu_swiglu(gate_and_up, dim=-1)


def geglu(gate_and_up: Tensor) -> Tensor:
    # Approximation 1 is tanh's.
    return torch_npu.npu_geglu(gate_and_up, dim=-1, approximate=1, activate_left=True)[0]


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    if len(targets) > _MAX_LOSS_ROWS:
        parts = zip(logits.split(_MAX_LOSS_ROWS), targets.split(_MAX_LOSS_ROWS), strict=True)
        return torch.cat([cross_entropy(*part) for part in parts])
    # The loss comes back in the logits' type, and half precision is too coarse for it.
    return torch_npu.npu_cross_entropy_loss(logits.float(), targets, reduction="none")[0]


def linear(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes a linear layer with `mm`.

    torch_npu's own `linear` gives the weight's gradient transposed, which autograd then copies.
    """
    # ZeRO-3 has its own `linear`, without which the backward pass would hold on to each gathered weight.
    is_divided = isinstance(weight, DTensor) or hasattr(weight, "ds_id")
    if bias is not None or is_divided or values.ndim < 2:
        return plain.linear(values, weight, bias)
    return torch.mm(values.flatten(0, -2), weight.T).view(*values.shape[:-1], len(weight))


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Calls the fused attention directly.

    SDPA reaches the same operator, but builds the mask in each call and wants the heads before the tokens.
    """
    _, heads, _, width = query.shape
    # The operator has no graph mode.
    if width > _MAX_HEAD_WIDTH or torch.compiler.is_compiling():
        return plain.causal_attention(query, key, value, scale)
    query, key, value = (cast_like_autocast(each).transpose(1, 2) for each in (query, key, value))
    return torch_npu.npu_fusion_attention(
        query,
        key,
        value,
        head_num=heads,
        input_layout="BSND",
        atten_mask=_compressed_mask(query.device),
        scale=scale,
        next_tockens=0,
        sparse_mode=_CAUSAL,
    )[0].transpose(1, 2)


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, ends: Ends, scale: float, window: int | None, dropout: float
) -> Tensor:
    _, heads, width = query.shape
    is_too_large = width > _MAX_HEAD_WIDTH or max(lengths_of(ends)) > _MAX_TOKENS
    # The operator has a dropout, but no check at start-up could compare that with the plain form's.
    if dropout or is_too_large or value.shape != key.shape:
        return plain.varlen_attention(query, key, value, ends, scale, window, dropout)

    def attend(query: Tensor, key: Tensor, value: Tensor, ends: Ends) -> Tensor:
        return torch_npu.npu_fusion_attention(
            query,
            key,
            value,
            head_num=heads,
            input_layout="TND",
            atten_mask=_compressed_mask(query.device),
            scale=scale,
            pre_tockens=_UNLIMITED if window is None else window - 1,
            next_tockens=0,
            actual_seq_qlen=ends,
            actual_seq_kvlen=ends,
            sparse_mode=_CAUSAL if window is None else _BAND,
        )[0]

    return attend_in_groups(attend, (query, key, value), ends, _MAX_DOCUMENTS, _MAX_TOKENS)


@cache
def _compressed_mask(device: torch.device) -> Tensor:
    """Returns the fixed-size causal mask that the fused attention takes for sequences of any length.

    Without it the operator ignores `sparse_mode`, and every token sees every other.
    """
    # A backward pass could not keep a tensor that was made in inference mode.
    with torch.inference_mode(False):
        return torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.bool).triu(1).to(device)


FUSED: dict[str, Operator] = {
    "rms_norm": rms_norm,
    "rotary": rotary,
    "swiglu": swiglu,
    "geglu": geglu,
    "cross_entropy": cross_entropy,
    "linear": linear,
    "causal_attention": causal_attention,
    "varlen_attention": varlen_attention,
    "grouped_linear": experts.grouped_linear,
    "permute": experts.permute,
    "unpermute": experts.unpermute,
}
