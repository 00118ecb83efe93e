"""The autograd function of the grouped linear kernels. Both of its passes use the device's grouped matrix product."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# Takes two factors and each group's cumulative end. [rows, k] times [groups, k, n] gives [rows, n], and a
# transposed [m, rows] times [rows, n] gives [groups, m, n].
GroupedProduct = Callable[[Tensor, Tensor, Tensor], Tensor]


def linear_with(
    product: GroupedProduct, rows: Tensor, weights: Tensor, counts: Tensor, ends_dtype: torch.dtype = torch.int32
) -> Tensor:
    """Computes `plain.grouped_linear` differentiably with `product`, which takes the ends in `ends_dtype`."""
    if not len(rows):
        # Any group's weight gives the empty result, and gives them all their gradient of zero.
        return functional.linear(rows, weights[0])
    # Some families store their weights as [groups, in, out], which the product takes as well.
    is_dense = weights.is_contiguous() or weights.mT.is_contiguous()
    # Ascend would add int64 up on its slow AI CPU.
    ends = counts.cumsum(0, dtype=torch.int32).to(ends_dtype)
    return _GroupedLinear.apply(product, rows.contiguous(), weights if is_dense else weights.contiguous(), counts, ends)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, product: GroupedProduct, rows: Tensor, weights: Tensor, counts: Tensor, ends: Tensor
    ) -> Tensor:
        ctx.product = product
        ctx.is_transposed = not weights.is_contiguous()
        # Only the weights' gradient needs the rows, so frozen weights keep none.
        ctx.save_for_backward(rows if weights.requires_grad else None, weights, counts, ends)
        return product(rows, weights.mT, ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, Tensor | None, None, None]:
        rows, weights, counts, ends = ctx.saved_tensors
        gradient = gradient.contiguous()
        of_rows = None
        of_weights = None
        if ctx.needs_input_grad[1]:
            of_rows = ctx.product(gradient, weights, ends)
        if ctx.needs_input_grad[2]:
            left, right = (rows, gradient) if ctx.is_transposed else (gradient, rows)
            # No kernel promises to write an empty group's product, and torch's has left garbage there on a B200.
            as_stored = ctx.product(left.T, right, ends).masked_fill_(counts[:, None, None] == 0, 0)
            of_weights = as_stored.mT if ctx.is_transposed else as_stored
        return None, of_rows, of_weights, None, None
