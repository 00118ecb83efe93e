"""Operators that reduce or sort. An empty list of axes stands for all."""

import torch

from emulated_chip.operators.registry import DType, Out, family, operator, wide


def _over_axes(function):
    def compute(values, axes, keeps: bool, out: Out):
        return function(values, axes or list(range(values.ndim)), keeps)

    return compute


def _over_axes_as(function):
    def compute(values, axes, keeps: bool, dtype: DType, out: Out):
        return function(values, axes, keeps, dtype=dtype)

    return compute


def _over_all(function):
    def compute(values, out: Out):
        return function(values)

    return compute


def _with_places(function):
    def compute(values, axis: int, keeps: bool, out: Out, places: Out):
        return function(values, axis, keeps)

    return compute


def _place_of(function):
    def compute(values, axis: int, keeps: bool, out: Out):
        return function(values, axis, keeps)

    return compute


family(
    _over_axes,
    {"All": torch.all, "Any": torch.any, "Amax": torch.amax, "Amin": torch.amin, "LogSumExp": torch.logsumexp},
)
family(_over_axes_as, {"ReduceSum": torch.sum, "Mean": torch.mean})
family(_over_all, {"Max": torch.max, "Min": torch.min})
family(_with_places, {"MaxDim": torch.max, "MinDim": torch.min})
family(_place_of, {"ArgMax": torch.argmax, "ArgMin": torch.argmin})


@operator("Cumsum")
def running_sum(values, axis: int, dtype: DType, out: Out):
    return values.cumsum(axis, dtype=dtype)


@operator("VarMean")
def variance_and_mean(values, axes, correction: int, keeps: bool, variance: Out, mean: Out):
    return torch.var_mean(wide(values), axes or None, correction=correction, keepdim=keeps)


@operator("Norm")
def norm(values, order, axes, keeps: bool, out: Out):
    return torch.linalg.vector_norm(wide(values), order, axes or None, keeps)


@operator("LinalgVectorNorm")
def norm_as(values, order, axes, keeps: bool, dtype: DType, out: Out):
    return norm(values, order, axes, keeps, out)


@operator("ForeachNorm")
def norm_of_each(values, order, out: Out):
    return norm(values, order, None, False, out)


@operator("Equal")
def equal(left, right, out: Out):
    return torch.tensor(left.equal(right))


@operator("Sort")
def sort(values, is_stable: bool, axis: int, descends: bool, out: Out, places: Out):
    return values.sort(stable=is_stable, dim=axis, descending=descends)


@operator("Topk")
def top(values, count: int, axis: int, takes_largest: bool, sorts: bool, out: Out, places: Out):
    return values.topk(count, axis, takes_largest, sorts)


@operator("Bincount")
def bincount(values, weights, least_bins: int, out: Out):
    return values.bincount(weights, least_bins)


@operator("Histc")
def histogram(values, bins: int, low, high, out: Out):
    return values.double().histc(bins, low, high)
