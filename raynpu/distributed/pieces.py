"""The part of a named tensor that one rank holds. Engines describe their state this way, and checkpoints store it."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor


@dataclass(frozen=True)
class Piece:
    name: str
    shape: tuple[int, ...]
    # Live state: writing to it changes the engine. It holds the whole's elements from `start` on, in row-major order.
    data: Tensor
    start: int = 0
    # "sharded": no other rank has these elements. "replicated": all do. "own": all do, and rank 0's copy counts.
    spread: Literal["sharded", "replicated", "own"] = "replicated"
