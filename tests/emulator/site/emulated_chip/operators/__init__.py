"""The aclnn operators that raynpu and its peers call. `registry` says how to add one."""

from emulated_chip.operators import (  # noqa: F401
    attention,
    copying,
    elementwise,
    experts,
    fused,
    images,
    indexing,
    layers,
    random,
    reductions,
)
from emulated_chip.operators.registry import OPERATORS

__all__ = ["OPERATORS"]
