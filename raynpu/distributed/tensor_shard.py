"""The part of a named tensor that one rank holds. Engines describe their state this way, and checkpoints store it."""

import math
from dataclasses import dataclass
from typing import Literal

from torch import Tensor


@dataclass(frozen=True)
class TensorShard:
    name: str
    shape: tuple[int, ...]
    # Live state: writing to it changes the engine. It holds the whole's elements from `start` on, in row-major order.
    data: Tensor
    start: int = 0
    # "sharded": this rank answers for these elements. "spare": another does. "replicated": all ranks have them.
    # "own": each rank has its own version, and rank 0's counts.
    # "mirror": another stage of the pipeline has the same elements, and saves them.
    spread: Literal["sharded", "spare", "replicated", "own", "mirror"] = "replicated"
    # Above 1, the order is that of so many equal blocks of columns, laid end to end. A shard lies in one block.
    column_blocks: int = 1
    # Where several ranks hold these same elements of a sharded tensor: which of how many this one is.
    copy: tuple[int, int] = (0, 1)

    @property
    def rows(self) -> range:
        """The indices along the whole's first axis that this shard has elements of."""
        width = math.prod(self.shape[1:]) // self.column_blocks
        offset = self.start % (math.prod(self.shape) // self.column_blocks)
        return range(offset // width, -(-(offset + self.data.numel()) // width))

    def copy_rows(self, rows: Tensor) -> None:
        """Take this shard's values from `whole[self.rows]`."""
        blocks = rows.reshape(len(self.rows), self.column_blocks, -1)
        block = blocks[:, self.start // (math.prod(self.shape) // self.column_blocks)]
        skipped = self.start % block.shape[1]
        self.data.copy_(block.flatten()[skipped : skipped + self.data.numel()].view(self.data.shape))

    def copy_whole(self, whole: Tensor) -> None:
        if self.data.numel():
            self.copy_rows(whole[self.rows.start : self.rows.stop] if whole.ndim else whole)


def keep_storage(parameter: Tensor, earlier: Tensor) -> None:
    """Turns `parameter.data = ...` into a write in place, since shards are views of the `earlier` data."""
    if parameter.data_ptr() != earlier.data_ptr():
        parameter.data = earlier.copy_(parameter.data)
