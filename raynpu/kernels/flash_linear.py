"""flash-linear-attention's Triton kernels for gated DeltaNet layers, on an NPU or a GPU.

Ascend's own `npu_chunk_gated_delta_rule` has no backward pass. The package is imported at the first call, so that one
which cannot start on this device merely fails its check.
"""

import importlib.util
from functools import lru_cache

import torch
from torch import Tensor

from raynpu.kernels.checking import Operator
from raynpu.kernels.varlen import Ends


def installed_kernels() -> dict[str, Operator]:
    """Returns the kernels by their names in `Kernels`, or none if the package is not installed."""
    if importlib.util.find_spec("fla") is None:
        return {}
    return {"short_convolution": short_convolution, "gated_delta_rule": gated_delta_rule}


def short_convolution(values: Tensor, weight: Tensor, positions: Tensor | None, ends: Ends | None) -> Tensor:
    from fla.modules.causal_conv1d import causal_conv1d

    result, _ = causal_conv1d(_as_one_row(values, ends), weight, activation="silu", **_boundaries(ends, values.device))
    return result.reshape(values.shape)


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor, positions: Tensor | None, ends: Ends | None
) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    inputs = [_as_one_row(each, ends) for each in (query, key, value, decay, rate)]
    result, _ = chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, **_boundaries(ends, value.device))
    return result.reshape(value.shape)


def _as_one_row(values: Tensor, ends: Ends | None) -> Tensor:
    """Joins the rows of a batch with documents, which the package takes in no other form."""
    return values if ends is None else values.flatten(0, 1)[None]


# All layers get the same tensors, so they are copied to the device once, and the package finds its tables by them.
@lru_cache(maxsize=8)
def _boundaries(ends: Ends | None, device: torch.device) -> dict[str, Tensor]:
    if ends is None:
        return {}
    # A backward pass could not keep a tensor that was made in inference mode.
    with torch.inference_mode(False):
        on_host = torch.tensor([0, *ends])
        return {"cu_seqlens": on_host.to(device), "cu_seqlens_cpu": on_host}
