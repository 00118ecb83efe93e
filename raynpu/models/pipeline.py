"""What a pipeline needs of a model that is cut into stages."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from raynpu.distributed.stage_links import StageLinks


class ChunkPass(NamedTuple):
    """A micro-batch's forward pass through one chunk of layers."""

    # From the stage before; None in the model's first chunk.
    received: Tensor | None
    # What was sent to the next stage, or else the loss.
    output: Tensor
    is_loss: bool


class Stage(Protocol):
    links: StageLinks
    # The parameters that both the first and the last stage hold.
    tied: list[str]

    def forward(self, chunk: int, loss_of: Callable[[nn.Module], Tensor], model: nn.Module) -> ChunkPass: ...
