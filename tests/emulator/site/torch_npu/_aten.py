"""ATen operators that the real package implements in a way of its own, or that have no CPU kernel to borrow."""

import warnings
from functools import cache

import torch

from . import _chip
from ._fused import npu_fusion_attention
from ._fused.attention import COMPRESSED_MASK_SIZE, DEFAULT_MASK, LEFT_UP_CAUSAL, UNLIMITED
from ._native import host_alias

_library = torch.library.Library("aten", "IMPL")
_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """As op-plugin's: the fused operator within its limits, and else torch's arithmetic."""
    options = attn_mask, dropout_p, is_causal
    # The compiler's stand-ins for tensors take the same way.
    if type(query) is not torch.Tensor or not _is_fused(query, key, value, *options):
        composite = torch.DispatchKey.CompositeImplicitAutograd
        return _SDPA._op_dk(composite, query, key, value, *options, scale=scale, enable_gqa=enable_gqa)
    if is_causal:
        hidden = _causal_mask(query.device)
    else:
        hidden = None if attn_mask is None else (~attn_mask).expand(*query.shape[:3], key.size(2))
    return npu_fusion_attention(
        query,
        key,
        value,
        query.size(1),
        "BNSD",
        atten_mask=hidden,
        scale=query.size(3) ** -0.5 if scale is None else scale,
        keep_prob=1 - dropout_p,
        next_tockens=0 if is_causal else UNLIMITED,
        sparse_mode=LEFT_UP_CAUSAL if is_causal else DEFAULT_MASK,
    )[0]


def _is_fused(query, key, value, mask, dropout, is_causal):
    if _chip.IS_FIRST_GENERATION or not query.dim() == key.dim() == value.dim() == 4 or dropout == 1:
        return False
    fits = query.numel() and query.size(1) <= 256 and value.size(3) <= query.size(3) <= 512
    takes_mask = mask is None or (mask.dtype == torch.bool and not is_causal)
    return fits and takes_mask and query.dtype in _FLOATS and query.size(1) % key.size(1) == 0


@cache
def _causal_mask(device):
    """op-plugin builds it in each call. Beside a small model that would outweigh the activations, so it is kept."""
    with torch.inference_mode(False):
        return torch.ones(COMPRESSED_MASK_SIZE, COMPRESSED_MASK_SIZE, dtype=torch.bool, device=device).triu(1)


def _histogram(values, *options):
    """transformers counts its experts' tokens in whole numbers, which the CPU's kernel refuses."""
    return torch.histc(host_alias(values).float(), *options).to(values.device, values.dtype)


# The kernels of torch's SyncBatchNorm.


def _others(values):
    return [axis for axis in range(values.dim()) if axis != 1]


def _spread(per_channel, values):
    return per_channel.view(1, -1, *[1] * (values.dim() - 2))


def _stats(input, eps):
    variance, mean = torch.var_mean(input.float(), _others(input), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(input, mean, invstd, running_mean, running_var, momentum, eps, counts):
    counts = counts.float()[:, None]
    total = counts.sum()
    whole_mean = (mean * counts).sum(0) / total
    variance = ((invstd.pow(-2) - eps + (mean - whole_mean).square()) * counts).sum(0) / total
    if running_mean is not None:
        running_mean.lerp_(whole_mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return whole_mean, (variance + eps).rsqrt()


def _normalize(input, weight, bias, mean, invstd, eps):
    return ((input - _spread(mean, input)) * _spread(invstd * weight, input) + _spread(bias, input)).to(input.dtype)


def _backward_reduce(grad_out, input, mean, invstd, weight, *_):
    total = grad_out.sum(_others(input), dtype=torch.float32)
    along = (grad_out * (input - _spread(mean, input))).sum(_others(input))
    return total, along, along * invstd, total.clone()


def _backward(grad_out, input, mean, invstd, weight, sum_dy, sum_dy_xmu, count):
    shift, slope = _spread(sum_dy / count.sum(), input), _spread(sum_dy_xmu * invstd.square() / count.sum(), input)
    gradient = (grad_out - shift - (input - _spread(mean, input)) * slope) * _spread(invstd * weight, input)
    return gradient.to(input.dtype)


with warnings.catch_warnings(action="ignore"):
    # It replaces the CPU's.
    _library.impl("histc", _histogram, "PrivateUse1")
for _key in ("AutogradPrivateUse1", "PrivateUse1"):
    _library.impl("scaled_dot_product_attention", _attention, _key)
_library.impl("batch_norm_stats", _stats, "PrivateUse1")
_library.impl("batch_norm_gather_stats_with_counts", _gather_stats, "PrivateUse1")
_library.impl("batch_norm_elemt", _normalize, "PrivateUse1")
_library.impl("batch_norm_backward_reduce", _backward_reduce, "PrivateUse1")
_library.impl("batch_norm_backward_elemt", _backward, "PrivateUse1")
