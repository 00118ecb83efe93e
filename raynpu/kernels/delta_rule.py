"""The two operators of a gated DeltaNet layer in plain torch, for rows that may hold several documents.

`positions` is [rows, tokens] and starts at 0 in each document. `ends` says the same on the host, for the kernels that
need it there. Both are None where each row is one document. Only elementwise operators and matrix products are used,
since those run on an NPU's own cores, and their number does not depend on the documents.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from raynpu.kernels.varlen import Ends

# The tokens whose updates of the state are solved for at once. It must be a power of two.
_CHUNK = 64
_NORM_EPSILON = 1e-6


def short_convolution(values: Tensor, weight: Tensor, positions: Tensor | None, ends: Ends | None) -> Tensor:
    """Convolves each channel over its last few tokens within the document, and applies SiLU.

    `values` is [rows, tokens, channels], and `weight` is [channels, taps].
    """
    # Recomputed in the backward pass, which would otherwise keep a copy of the input for each tap.
    return checkpoint(_convolve, values, weight, positions, use_reentrant=False, preserve_rng_state=False)


def _convolve(values: Tensor, weight: Tensor, positions: Tensor | None) -> Tensor:
    tokens = values.shape[1]
    taps = weight.float().unbind(1)[::-1]
    padded = functional.pad(values, (0, 0, len(taps) - 1, 0))
    total = values * taps[0]
    for distance in range(1, len(taps)):
        earlier = padded.narrow(1, len(taps) - 1 - distance, tokens)
        if positions is not None:
            earlier = earlier.masked_fill(positions[..., None] < distance, 0)
        total = total + earlier * taps[distance]
    return functional.silu(total).to(values.dtype)


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor, positions: Tensor | None, ends: Ends | None
) -> Tensor:
    """Computes linear attention by the gated delta rule, with a state that starts at zero in each document.

    At each token a head's state S is multiplied by `exp(decay)`, and then gains `rate * key (value - key S)`. The
    result is `query S / sqrt(width)`. Queries and keys are first scaled to length 1.

    `query`, `key` and `value` are [rows, tokens, heads, width], and groups of value heads may share a head of `query`
    and `key`. `decay` and `rate` are [rows, tokens, value heads].
    """
    if positions is None:
        positions = torch.arange(value.shape[1], device=value.device).expand(value.shape[:2])
    # Recomputed in the backward pass: its fp32 intermediates are as large as all the rest of a layer's.
    inputs = (query, key, value, decay, rate, positions)
    return checkpoint(_delta_rule_in_fp32, *inputs, use_reentrant=False, preserve_rng_state=False)


def _delta_rule_in_fp32(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor, positions: Tensor
) -> Tensor:
    group = value.shape[2] // key.shape[2]
    with torch.autocast(value.device.type, enabled=False):
        query = _unit_length(query) * query.shape[-1] ** -0.5
        chunked = _scan_chunks(
            _in_chunks(query.repeat_interleave(group, 2)),
            _in_chunks(_unit_length(key).repeat_interleave(group, 2)),
            _in_chunks(value.float()),
            _in_chunks(decay.float()[..., None]),
            _in_chunks(rate.float()[..., None]),
            _in_chunks(positions.float()[..., None, None]),
        )
    return chunked.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, : value.shape[1]].to(value.dtype)


def _unit_length(vectors: Tensor) -> Tensor:
    wide = vectors.float()
    return wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + _NORM_EPSILON)


def _in_chunks(values: Tensor) -> Tensor:
    """Turns [rows, tokens, heads, width] into [chunks, rows, heads, _CHUNK, width], padded with zeros."""
    padded = functional.pad(values, (0, 0, 0, 0, 0, -values.shape[1] % _CHUNK))
    return padded.unflatten(1, (-1, _CHUNK)).permute(1, 0, 3, 2, 4).contiguous()


def _scan_chunks(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor, positions: Tensor) -> Tensor:
    """Solves for the updates within all chunks at once, and then carries the state from chunk to chunk."""
    places = torch.arange(_CHUNK, device=value.device, dtype=torch.float32)[:, None]
    behind = places - places.T
    sees = ((behind >= 0) & (behind <= positions)).float()
    # Masks, and not a running sum, so that not even the rounding depends on another document.
    decayed = (sees * decay.mT).sum(-1, keepdim=True)
    # The share that is left at each token of an earlier token's update, and of the state from before the chunk.
    of_update = ((decayed - decayed.mT) * sees).exp() * sees
    of_state = decayed.exp() * (positions > places)
    solver = _UnitLowerInverse.apply(rate * (key @ key.mT) * of_update * (behind > 0))
    from_values = solver @ (rate * value)
    from_state = solver @ (rate * of_state * key)
    written_keys = key.mT * of_update[..., -1:, :]
    state = value.new_zeros(*value.shape[1:3], key.shape[-1], value.shape[-1])
    states = []
    updates = []
    for own, known, keys, left in zip(from_values, from_state, written_keys, of_state[..., -1:, :], strict=True):
        states.append(state)
        updates.append(own - known @ state)
        state = left * state + keys @ updates[-1]
    return (query * of_state) @ torch.stack(states) + ((query @ key.mT) * of_update) @ torch.stack(updates)


class _UnitLowerInverse(torch.autograd.Function):
    """Inverts the identity plus a strictly lower triangular matrix, by merging the inverses of ever larger blocks.

    The shorter product of (1 + A^2^k) loses all precision where keys repeat, as they do in padding.
    """

    @staticmethod
    def forward(ctx: Any, lower: Tensor) -> Tensor:
        places = torch.arange(_CHUNK, device=lower.device, dtype=torch.float32)

        def in_blocks(side: int) -> Tensor:
            blocks = (places / side).floor()
            return (blocks[:, None] == blocks).float()

        inverse = in_blocks(1) - lower * in_blocks(2)
        for power in range(1, _CHUNK.bit_length() - 1):
            corners = lower * (in_blocks(2 << power) - in_blocks(1 << power))
            inverse = inverse - inverse @ corners @ inverse
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (inverse,) = ctx.saved_tensors
        return -(inverse.mT @ upstream @ inverse.mT)
