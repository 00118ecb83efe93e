"""The operators that may have a faster implementation. `plain` defines the reference for each, under the same name."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from raynpu.kernels.varlen import Ends

Affine = Callable[[Tensor, Tensor, Tensor | None], Tensor]
DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None, Ends | None], Tensor]


@dataclass(frozen=True)
class Kernels:
    """The faster implementations in use. A field is None where the model's own code runs.

    A kernel accepts every argument that its reference accepts, and calls the reference for those that it cannot handle.
    """

    rms_norm: Callable[[Tensor, Tensor, float], Tensor] | None = None
    rotary: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    swiglu: Callable[[Tensor], Tensor] | None = None
    geglu: Callable[[Tensor], Tensor] | None = None
    cross_entropy: Callable[[Tensor, Tensor], Tensor] | None = None
    linear: Affine | None = None
    causal_attention: Callable[[Tensor, Tensor, Tensor, float], Tensor] | None = None
    varlen_attention: Callable[[Tensor, Tensor, Tensor, Ends, float, int | None, float], Tensor] | None = None
    linear_cross_entropy: Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor] | None = None
    upsampled_conv3x3: Affine | None = None
    grouped_linear: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    permute: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    unpermute: Callable[[Tensor, Tensor, Tensor | None], Tensor] | None = None
    short_convolution: Callable[[Tensor, Tensor, Tensor | None, Ends | None], Tensor] | None = None
    gated_delta_rule: DeltaRule | None = None

    def names(self) -> list[str]:
        """Returns the names of the operators that have a kernel."""
        return [name for name, kernel in vars(self).items() if kernel]
