"""Synchronized BatchNorm, with statistics over the micro-batches of all ranks.

torch's SyncBatchNorm refuses CPU tensors, and makes the host wait for the device.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional


def mark_filler(norms: list[Any], is_filler: bool, has_fillers: bool) -> None:
    """Tells the norms whether this rank's micro-batch is a filler, and whether any rank's is.

    A filler's values stay out of the statistics.
    """
    for norm in norms:
        norm.is_filler = is_filler
        norm.has_fillers = has_fillers


def normalize(values: Tensor, norm: Any, ranks: int) -> Tensor:
    """Applies a BatchNorm2d in training mode, with the statistics of all ranks, or with `ranks=1` of this one."""
    arguments = values, norm.weight.float(), norm.bias.float(), norm
    # CANN's operators take no count of zero. All ranks must choose alike, since the two forms' collectives differ.
    if values.device.type == "npu" and ranks > 1 and not getattr(norm, "has_fillers", False):
        return _SynchronizedOnNpu.apply(*arguments, ranks)
    counted = 0.0 if ranks > 1 and getattr(norm, "is_filler", False) else 1.0
    return _Synchronized.apply(*arguments, counted, ranks)


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


class _Synchronized(torch.autograd.Function):
    """Synchronized BatchNorm from ordinary operators. `counted` is 0 for a filler, and 1 otherwise."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, weight: Tensor, bias: Tensor, norm: Any, counted: float, ranks: int
    ) -> Tensor:
        channels = values.shape[1]
        local_mean = values.mean((0, 2, 3), dtype=torch.float32)
        local_variance = (values - _over_channels(local_mean)).square_().mean((0, 2, 3))
        local = torch.cat([local_mean, local_variance, local_mean.new_full((1,), counted * values.numel() / channels)])
        gathered = local.repeat(ranks)
        if ranks > 1:
            dist.all_gather_into_tensor(gathered, local)
        # Combining means and variances loses less than combining sums of squares.
        means, variances, counts = gathered.view(ranks, -1).split([channels, channels, 1], dim=1)
        total = counts.sum()
        mean = (means * counts).sum(0) / total
        variance = ((variances + (means - mean).square()) * counts).sum(0) / total
        norm.num_batches_tracked += 1
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * total / (total - 1).clamp(min=1), norm.momentum)
        ctx.save_for_backward(values, weight, mean, torch.rsqrt(variance + norm.eps), total)
        ctx.counted = counted
        ctx.ranks = ranks
        return functional.batch_norm(values, mean, variance, weight, bias, training=False, eps=norm.eps)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        values, weight, mean, inverse_deviation, total = ctx.saved_tensors
        centered = values - _over_channels(mean)
        bias_gradient = upstream.sum((0, 2, 3), dtype=torch.float32)
        weight_gradient = (upstream * centered).sum((0, 2, 3)) * inverse_deviation
        sums = torch.stack([bias_gradient, weight_gradient])
        if ctx.ranks > 1:
            dist.all_reduce(sums)
        shift, slope = sums * (ctx.counted / total)
        gain = weight * inverse_deviation
        gradient = centered.mul_(_over_channels(-slope * inverse_deviation * gain)).addcmul_(
            upstream, _over_channels(gain)
        )
        return gradient.sub_(_over_channels(shift * gain)), weight_gradient, bias_gradient, None, None, None


class _SynchronizedOnNpu(torch.autograd.Function):
    """Synchronized BatchNorm from Ascend's dedicated operators, which takes far fewer kernel launches."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor, norm: Any, ranks: int) -> Tensor:
        channels = values.shape[1]
        count = weight.new_full((1,), values.numel() // channels)
        # Of these operators, this one alone takes no bf16 on Atlas A2 and A3.
        statistics = torch.batch_norm_stats(values.float() if values.dtype == torch.bfloat16 else values, norm.eps)
        local = torch.cat([*statistics, count])
        gathered = local.new_empty(ranks * len(local))
        dist.all_gather_into_tensor(gathered, local)
        means, inverse_deviations, counts = gathered.view(ranks, -1).split([channels, channels, 1], dim=1)
        running = norm.running_mean, norm.running_var, norm.momentum
        mean, inverse_deviation = torch.batch_norm_gather_stats_with_counts(
            values, means, inverse_deviations, *running, norm.eps, counts[:, 0]
        )
        norm.num_batches_tracked += 1
        ctx.save_for_backward(values, mean, inverse_deviation, weight, counts[:, 0])
        return torch.batch_norm_elemt(values, weight, bias, mean, inverse_deviation, norm.eps)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        values, mean, inverse_deviation, weight, counts = ctx.saved_tensors
        given = upstream, values, mean, inverse_deviation, weight
        *local, weight_gradient, bias_gradient = torch.batch_norm_backward_reduce(*given, True, True, True)
        sums = torch.stack(local)
        dist.all_reduce(sums)
        gradient = torch.batch_norm_backward_elemt(*given, sums[0], sums[1], counts)
        return gradient, weight_gradient, bias_gradient, None, None


def _over_channels(per_channel: Tensor) -> Tensor:
    return per_channel.view(1, -1, 1, 1)
