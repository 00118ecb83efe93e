"""The reference for each operator of `Kernels`, in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from raynpu.kernels.delta_rule import gated_delta_rule as gated_delta_rule
from raynpu.kernels.delta_rule import short_convolution as short_convolution
from raynpu.kernels.varlen import Ends, lengths_of

IGNORED = -100
# The queries that one mask covers, where attention needs a mask.
_QUERY_BLOCK = 256


def rms_norm(values: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = values.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(values.dtype)


def rotary(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies rotary position embeddings.

    `values` is [batch, heads, tokens, width]; `cos` and `sin` are [1 or batch, 1, tokens, width].
    """
    first, second = values.chunk(2, dim=-1)
    return values * cos + torch.cat([-second, first], dim=-1) * sin


def swiglu(gate_and_up: Tensor) -> Tensor:
    """Returns `silu(gate) * up`, where `gate` and `up` are the halves of the last axis."""
    gate, up = gate_and_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def geglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return functional.gelu(gate, approximate="tanh") * up


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Returns one loss for each row. Every target must be a valid class."""
    return functional.cross_entropy(logits.float(), targets, reduction="none")


def linear(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(values, weight, bias)


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Computes causal attention on [batch, heads, tokens, width] tensors with equally many tokens.

    Groups of query heads may share a head of `key` and `value`.
    """
    is_grouped = query.shape[1] != key.shape[1]
    return functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=scale, enable_gqa=is_grouped
    )


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, ends: Ends, scale: float, window: int | None, dropout: float
) -> Tensor:
    """Computes causal attention within each document, in memory that is linear in the tokens.

    The tensors are [tokens, heads, width], and groups of query heads may share a head of `key` and `value`. With a
    `window`, a query sees that many keys, of which its own is the last.
    """
    # On a GPU, SDPA takes grouped heads in fp32 only by keeping all the probabilities.
    if (group := query.shape[1] // key.shape[1]) > 1:
        key = key.repeat_interleave(group, 1)
        value = value.repeat_interleave(group, 1)
    queries, keys, values = (whole[None].split(lengths_of(ends), 1) for whole in (query, key, value))
    results = [
        _attend_in_document(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), scale, window, dropout)
        for query, key, value in zip(queries, keys, values, strict=True)
    ]
    return torch.cat([result.transpose(1, 2) for result in results], 1).squeeze(0)


def _attend_in_document(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, dropout: float
) -> Tensor:
    tokens = query.shape[2]
    # On a CPU, SDPA with dropout keeps all the probabilities too.
    is_quadratic = dropout > 0 and query.device.type == "cpu" and tokens > _QUERY_BLOCK
    if not is_quadratic and (window is None or window >= tokens):
        return functional.scaled_dot_product_attention(query, key, value, None, dropout, is_causal=True, scale=scale)

    def attend(block: Tensor, key: Tensor, value: Tensor, end: int) -> Tensor:
        start = 0 if window is None else max(end - block.shape[2] - window + 1, 0)
        mask = causal_band(block.shape[2], end - start, window, block.device)
        seen_keys = key[:, :, start:end]
        seen_values = value[:, :, start:end]
        return functional.scaled_dot_product_attention(block, seen_keys, seen_values, mask, dropout, scale=scale)

    results = []
    end = 0
    for block in query.split(_QUERY_BLOCK, 2):
        end += block.shape[2]
        # Recomputed in the backward pass, so that one block's mask and probabilities exist at a time.
        results.append(checkpoint(attend, block, key, value, end, use_reentrant=False, preserve_rng_state=dropout > 0))
    return torch.cat(results, 2)


def causal_band(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """Returns a mask that is True where a query sees a key. The last query belongs to the last key's token."""
    behind = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
    return (behind >= 0) & (behind < (window or keys))


def linear_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """Applies the output layer, and returns the loss summed over the rows whose target is not IGNORED."""
    logits = functional.linear(hidden, weight, bias).float()
    return functional.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")


def upsampled_conv3x3(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Upsamples a feature map by 2 with nearest neighbours, and applies a 3x3 convolution."""
    return functional.conv2d(functional.interpolate(values, scale_factor=2, mode="nearest"), weight, bias, padding=1)


def grouped_linear(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Applies `weights[0]` to the first `counts[0]` rows, and so on.

    `weights` is [groups, out, in], in the rows' dtype. Any group may be empty, or all of them. An empty group's weight
    gets a gradient of zero.
    """
    groups = rows.split(counts.tolist())
    return torch.cat([functional.linear(group, weight) for group, weight in zip(groups, weights.unbind(), strict=True)])


def permute(tokens: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
    """Copies each token once for each of its experts in the [tokens, k] `choices`, stably sorted by expert.

    Returns those rows, and each choice's index among them.
    """
    # Ascend sorts whole numbers on its slow AI CPU.
    order = choices.flatten().float().argsort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return tokens.index_select(0, order // choices.shape[1]), places.int()


def unpermute(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    """Reverses `permute`, and sums each token's rows with its [tokens, k] fp32 `weights`. Without weights, k is 1."""
    unsorted = rows.index_select(0, places)
    if weights is None:
        return unsorted
    return (unsorted.view(*weights.shape, rows.shape[1]) * weights[..., None]).sum(1).to(rows.dtype)
