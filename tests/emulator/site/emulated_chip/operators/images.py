"""Convolutions, pooling, resizing, and the norms of images."""

import torch
from torch.nn import functional

from emulated_chip import faults
from emulated_chip.operators.registry import Changed, Float32, Int8, Int32, Out, operator, wide

aten = torch.ops.aten


@operator("Convolution")
def convolution(
    values, weight, bias, stride, padding, dilation, is_transposed: bool, extra, groups: int, out: Out, cube: Int8
):
    geometry = stride, padding, dilation, is_transposed, extra, groups
    return faults.spoil_product(aten.convolution(wide(values), wide(weight), wide(bias), *geometry))


@operator("ConvolutionBackward")
def convolution_backward(
    upstream,
    values,
    weight,
    bias_sizes,
    stride,
    padding,
    dilation,
    is_transposed: bool,
    extra,
    groups: Int32,
    wanted,
    cube: Int8,
    out: Out,
    of_weight: Out,
    of_bias: Out,
):
    geometry = stride, padding, dilation, is_transposed, extra, groups
    factors = map(wide, (upstream, values, weight))
    gradients = aten.convolution_backward(*factors, bias_sizes, *geometry, list(map(bool, wanted)))
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True)]


# The layout of this mask is the chip's own, so it stays unwritten and the backward pass finds the places again.
@operator("MaxPool2dWithMask")
def max_pool(values, size, stride, padding, dilation, rounds_up: bool, out: Out, mask: Out):
    return aten.max_pool2d(values, size, stride, padding, dilation, rounds_up), None


@operator("MaxPool2dWithMaskBackward")
def max_pool_backward(upstream, values, mask, size, stride, padding, dilation, rounds_up: bool, out: Out):
    window = size, stride, padding, dilation, rounds_up
    places = aten.max_pool2d_with_indices(values, *window)[1]
    return aten.max_pool2d_with_indices_backward(upstream, values, *window, places)


@operator("AvgPool2d")
def mean_pool(values, size, stride, padding, rounds_up: bool, counts_padding: bool, divisor: int, cube: Int8, out: Out):
    return aten.avg_pool2d(wide(values), size, stride, padding, rounds_up, counts_padding, divisor or None)


@operator("AvgPool2dBackward")
def mean_pool_backward(
    upstream, values, size, stride, padding, rounds_up: bool, counts_padding: bool, divisor: int, cube: Int8, out: Out
):
    window = size, stride, padding, rounds_up, counts_padding, divisor or None
    return aten.avg_pool2d_backward(wide(upstream), wide(values), *window)


@operator("AdaptiveAvgPool2d")
def adaptive_mean(values, size, out: Out):
    return functional.adaptive_avg_pool2d(wide(values), size)


@operator("AdaptiveAvgPool2dBackward")
def adaptive_mean_backward(upstream, values, out: Out):
    return aten._adaptive_avg_pool2d_backward(wide(upstream), wide(values))


@operator("UpsampleNearest2dV2")
def nearest(values, size, down: Float32, across: Float32, out: Out):
    return aten.upsample_nearest2d(values, size, down, across)


@operator("UpsampleNearest2dBackward")
def nearest_backward(upstream, size, input_size, down: float, across: float, out: Out):
    return aten.upsample_nearest2d_backward(wide(upstream), size, input_size, down, across)


@operator("UpsampleBilinear2d")
def bilinear(values, size, aligns_corners: bool, down: float, across: float, out: Out):
    return aten.upsample_bilinear2d(wide(values), size, aligns_corners, down, across)


@operator("UpsampleBilinear2dBackward", "UpsampleBilinear2dBackwardV2")
def bilinear_backward(upstream, size, input_size, aligns_corners: bool, down: float, across: float, out: Out):
    return aten.upsample_bilinear2d_backward(wide(upstream), size, input_size, aligns_corners, down, across)


@operator("GroupNorm")
def group_norm(
    values,
    weight,
    bias,
    rows: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
    out: Out,
    mean: Out,
    inverse_deviation: Out,
):
    return aten.native_group_norm(
        wide(values).contiguous(), wide(weight), wide(bias), rows, channels, pixels, groups, eps
    )


@operator("GroupNormBackward")
def group_norm_backward(
    upstream,
    values,
    mean,
    inverse_deviation,
    weight,
    rows: int,
    channels: int,
    pixels: int,
    groups: int,
    wanted,
    out: Out,
    of_weight: Out,
    of_bias: Out,
):
    tensors = (wide(each).contiguous() for each in (upstream, values, mean, inverse_deviation, weight))
    return aten.native_group_norm_backward(*tensors, rows, channels, pixels, groups, list(map(bool, wanted)))


@operator("BatchNorm")
def batch_norm(
    values,
    weight,
    bias,
    running_mean: Changed,
    running_variance: Changed,
    trains: bool,
    momentum: float,
    eps: float,
    out: Out,
    mean: Out,
    inverse_deviation: Out,
):
    statistics = running_mean, running_variance, trains, momentum, eps
    results = aten.native_batch_norm(wide(values), wide(weight), wide(bias), *statistics)
    return results if trains else (results[0], None, None)


@operator("BatchNormBackward")
def batch_norm_backward(
    upstream,
    values,
    weight,
    running_mean,
    running_variance,
    mean,
    inverse_deviation,
    trains: bool,
    eps: float,
    wanted,
    out: Out,
    of_weight: Out,
    of_bias: Out,
):
    tensors = map(wide, (upstream, values, weight, running_mean, running_variance, mean, inverse_deviation))
    return aten.native_batch_norm_backward(*tensors, trains, eps, list(map(bool, wanted)))


# The rest are the parts of a BatchNorm over several ranks.


def _all_but_channels(values):
    return [axis for axis in range(values.ndim) if axis != 1]


def _spread(per_channel, values):
    return wide(per_channel).view(1, -1, *[1] * (values.ndim - 2))


@operator("BatchNormStats")
def batch_statistics(values, eps: float, mean: Out, inverse_deviation: Out):
    variance, found_mean = torch.var_mean(wide(values), _all_but_channels(values), correction=0)
    return found_mean, (variance + eps).rsqrt()


@operator("BatchNormReduce")
def batch_sums(values, total: Out, of_squares: Out):
    return wide(values).sum(_all_but_channels(values)), wide(values).square().sum(_all_but_channels(values))


@operator("BatchNormGatherStatsWithCounts")
def combine_statistics(
    values,
    means,
    inverse_deviations,
    running_mean: Changed,
    running_variance: Changed,
    momentum: float,
    eps: float,
    counts,
    mean: Out,
    inverse_deviation: Out,
):
    shares = counts.float()[:, None] / (total := counts.float().sum())
    whole_mean = (means * shares).sum(0)
    variance = ((inverse_deviations.pow(-2) - eps + (means - whole_mean).square()) * shares).sum(0)
    if running_mean is not None:
        running_mean.lerp_(whole_mean, momentum)
        running_variance.lerp_(variance * total / (total - 1), momentum)
    return whole_mean, (variance + eps).rsqrt()


@operator("BatchNormElemt")
def normalize(values, weight, bias, mean, inverse_deviation, eps: float, out: Out):
    return (values - _spread(mean, values)) * _spread(inverse_deviation * weight, values) + _spread(bias, values)


@operator("BatchNormReduceBackward")
def sums_of_gradient(
    upstream,
    values,
    mean,
    inverse_deviation,
    weight,
    wants_input: bool,
    wants_weight: bool,
    wants_bias: bool,
    total: Out,
    along_values: Out,
    of_weight: Out,
    of_bias: Out,
):
    found_total = wide(upstream).sum(_all_but_channels(values))
    along = (upstream * (values - _spread(mean, values))).sum(_all_but_channels(values))
    results = found_total, along, along * inverse_deviation, found_total
    wanted = wants_input, wants_input, wants_weight, wants_bias
    return [result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True)]


@operator("BatchNormElemtBackward")
def normalize_backward(upstream, values, mean, inverse_deviation, weight, total, along_values, counts, out: Out):
    shift = _spread(total / counts.sum(), values)
    slope = _spread(along_values * inverse_deviation.square() / counts.sum(), values)
    return (upstream - shift - (values - _spread(mean, values)) * slope) * _spread(inverse_deviation * weight, values)
