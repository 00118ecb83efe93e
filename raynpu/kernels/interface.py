"""The operators that may have a faster form."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Kernels:
    """The fused forms in use; None where the model's own code runs."""

    rms_norm: Callable[[Tensor, Tensor, float], Tensor] | None = None
    rotary: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    swiglu: Callable[[Tensor, Tensor], Tensor] | None = None
    cross_entropy: Callable[[Tensor, Tensor], Tensor] | None = None
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor] | None = None

    def names(self) -> list[str]:
        return [name for name, kernel in vars(self).items() if kernel]
