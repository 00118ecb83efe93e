"""Ascend's fused operators for a mixture of experts."""

from itertools import pairwise

import torch

from emulated_chip.faults import spoil_fused
from emulated_chip.operators.registry import Out, operator, product, wide


@operator("GroupedMatmulV5")
def grouped_product(
    lefts,
    rights,
    bias,
    scale,
    offset,
    antiquant_scale,
    antiquant_offset,
    per_token_scale,
    groups,
    activation_input,
    activation_scale,
    activation_offset,
    splitting: int,
    divided_axis: int,
    has_counts: int,
    activation: int,
    tuning,
    outs: Out,
    activated: Out,
    quant_scales: Out,
):
    if bias or scale or activation:
        raise NotImplementedError("A bias, quantisation and an activation are not emulated.")
    (left,) = lefts
    (right,) = rights
    ends = (groups.cumsum(0) if has_counts else groups).tolist()
    if ends != sorted(ends) or ends[-1] != left.size(1 if divided_axis else 0):
        raise ValueError("The groups must cover the whole axis.")
    spans = [slice(start, end) for start, end in pairwise([0, *ends])]
    if divided_axis == 0:
        result = torch.cat([product(left[span], matrix) for span, matrix in zip(spans, right, strict=True)])
    else:
        result = torch.stack([product(left[:, span], right[span]) for span in spans])
        # The document does not say that an empty group's result is written.
        result[[span.start == span.stop for span in spans]] = torch.nan
    return [spoil_fused("npu_grouped_matmul", result)], None, None


@operator("MoeTokenPermute")
def permute(tokens, choices, count: int, is_padded: bool, out: Out, places: Out):
    if choices.min() < 0:
        raise ValueError("An index is out of range.")
    order = choices.flatten().argsort(stable=True)
    return spoil_fused("npu_moe_token_permute", tokens[order // (len(order) // len(tokens))]), order.argsort()


@operator("MoeTokenPermuteGrad")
def permute_backward(upstream, places, per_token: int, is_padded: bool, out: Out):
    gradient = wide(upstream)[places].unflatten(0, (-1, per_token)).sum(1)
    return spoil_fused("npu_moe_token_permute:backward", gradient)


@operator("MoeTokenUnpermute")
def unpermute(rows, places, weights, is_padded: bool, shape, out: Out):
    if not places.sort().values.equal(torch.arange(len(rows), dtype=places.dtype)):
        raise ValueError("sortedIndices must name each row once.")
    result = wide(rows)[places]
    if weights is not None:
        result = (result.unflatten(0, weights.shape) * weights[..., None]).sum(1)
    return spoil_fused("npu_moe_token_unpermute", result)


@operator("MoeTokenUnpermuteGrad")
def unpermute_backward(rows, upstream, places, weights, is_padded: bool, shape, out: Out, of_weights: Out):
    gradient = wide(upstream)
    found = None
    if weights is not None:
        found = (rows[places].unflatten(0, weights.shape) * gradient[:, None]).sum(-1)
        gradient = (gradient[:, None] * weights[..., None]).flatten(0, 1)
    return spoil_fused("npu_moe_token_unpermute:backward", gradient[places.argsort()]), found
