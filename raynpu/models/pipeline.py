"""What a pipeline needs of a model that is cut into stages, and where to cut it."""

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


def chunk_sizes(layers: int, stages: int, chunks: int, output_cost: float) -> list[int]:
    """The layers of each chunk, in the model's order. The output layer costs the last stage `output_cost` layers."""
    sizes, costs = [1] * (stages * chunks), [0.0] * (stages - 1) + [output_cost]
    for _ in range(layers - len(sizes)):
        # Among equals the later stage, which holds fewer micro-batches' activations.
        stage = min(range(stages)[::-1], key=costs.__getitem__)
        sizes[min(range(stage, len(sizes), stages), key=sizes.__getitem__)] += 1
        costs[stage] += 1
    return sizes
