"""What LoRA needs to know about a mixture of experts."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn


class Projection(NamedTuple):
    """The sizes of one of the experts' stacked linear layers."""

    experts: int
    inputs: int
    outputs: int


@dataclass(frozen=True)
class MixtureParts:
    """The parts of a mixture that LoRA treats apart. A model of another kind has none."""

    # By name, the stacked weights whose module applies a `StackAdapter`.
    stacks: dict[str, Projection] = field(default_factory=dict)
    routers: list[nn.Module] = field(default_factory=list)
