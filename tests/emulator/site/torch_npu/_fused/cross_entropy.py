"""The fused cross-entropy loss."""

import torch

from .checks import require, require_one_float_dtype, require_second_generation

NAME = "npu_cross_entropy_loss"
MAX_ROWS = 200_000


def cross_entropy_loss(
    input,
    target,
    weight=None,
    reduction="mean",
    ignore_index=-100,
    label_smoothing=0.0,
    lse_square_scale_for_zloss=0.0,
    return_zloss=False,
):
    _check_tensors(input, target, weight)
    require(reduction in ("mean", "sum", "none"), f"{NAME}: reduction must be 'mean', 'sum' or 'none'")
    require(ignore_index < input.size(1), f"{NAME}: ignore_index must be below the number of classes")
    require(0 <= label_smoothing < 1, f"{NAME}: label_smoothing must be in [0, 1)")
    require(lse_square_scale_for_zloss == 0 and not return_zloss, f"{NAME}: z-loss is not supported")

    logits = input.float()
    loss = torch.nn.functional.cross_entropy(
        logits, target, weight, reduction=reduction, ignore_index=ignore_index, label_smoothing=label_smoothing
    )
    log_probabilities = logits.detach().log_softmax(-1)
    return loss.reshape(-1).to(input.dtype), log_probabilities.to(input.dtype), input.new_empty(0), input.new_empty(0)


def _check_tensors(input, target, weight):
    require_second_generation(NAME)
    require_one_float_dtype(NAME, input)
    require(input.dim() == 2 and 0 < input.size(0) <= MAX_ROWS, f"{NAME}: input must be [N, C], N at most {MAX_ROWS}")
    require(target.dtype == torch.int64 and target.shape == input.shape[:1], f"{NAME}: target must be int64 and [N]")
    require(weight is None or weight.dtype == torch.float32, f"{NAME}: weight must be float32")
    # Unlike torch, the documentation takes a negative ignore_index to mean that no label is ignored.
    in_range = (target >= 0) & (target < input.size(1))
    torch._assert_async(in_range.all(), f"{NAME}: every target must be in [0, C)")
