"""Makes torch's GELU on an NPU the function that it is elsewhere.

torch_npu drops `approximate` and always computes tanh's form. `TORCH_NPU_USE_COMPATIBLE_IMPL=1` mends that too, but it
also sends LayerNorm, convolution, pooling and attention another way.
"""

import warnings
from functools import cache

import torch
import torch_npu
from torch import Tensor


@cache
def honour_approximate() -> torch.library.Library:
    """Replaces the operators for the whole process, the user's own layers included. They last as long as the result."""
    library = torch.library.Library("aten", "IMPL")
    kernels = {
        "gelu": torch_npu.npu_gelu,
        "gelu.out": _gelu_into,
        "gelu_": _gelu_in_place,
        "gelu_backward": torch_npu.npu_gelu_backward,
    }
    # torch warns that a kernel is being replaced.
    with warnings.catch_warnings(action="ignore"):
        for name, kernel in kernels.items():
            library.impl(name, kernel, "PrivateUse1")
    return library


def _gelu_into(values: Tensor, *, approximate: str = "none", out: Tensor) -> Tensor:
    return out.resize_(values.shape).copy_(torch_npu.npu_gelu(values, approximate=approximate))


def _gelu_in_place(values: Tensor, *, approximate: str = "none") -> Tensor:
    return values.copy_(torch_npu.npu_gelu(values, approximate=approximate))
