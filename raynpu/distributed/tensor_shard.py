"""The part of a named tensor that one rank holds. Engines describe their state this way, and checkpoints store it."""

import math
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

Spread = Literal["sharded", "spare", "replicated", "own", "mirror"]


@dataclass(frozen=True)
class TensorShard:
    """A run of consecutive elements of a full tensor of `shape`."""

    name: str
    shape: tuple[int, ...]
    # A view of the engine's live state. It holds the full tensor's elements from `start` on, in row-major order.
    data: Tensor
    start: int = 0
    # "sharded": this rank is responsible for these elements. "spare": another rank is. "replicated": all have them.
    # "own": each rank has its own version, and rank 0's counts.
    # "mirror": another stage of the pipeline has the same elements, and saves them.
    spread: Spread = "replicated"
    # Above 1, the elements are numbered block by block, over this many equal column blocks. A shard lies in one block.
    column_blocks: int = 1
    # Where several ranks hold these same elements of a sharded tensor: this copy's index, and the number of copies.
    copy: tuple[int, int] = (0, 1)

    @property
    def rows(self) -> range:
        """The indices along the full tensor's first axis that this shard has elements of."""
        width = math.prod(self.shape[1:]) // self.column_blocks
        offset = self.start % (math.prod(self.shape) // self.column_blocks)
        return range(offset // width, -(-(offset + self.data.numel()) // width))

    def copy_rows(self, rows: Tensor) -> None:
        """Fills this shard from `rows`, which is `whole[self.rows]`."""
        blocks = rows.reshape(len(self.rows), self.column_blocks, -1)
        block = blocks[:, self.start // (math.prod(self.shape) // self.column_blocks)]
        skipped = self.start % block.shape[1]
        self.data.copy_(block.flatten()[skipped : skipped + self.data.numel()].view(self.data.shape))

    def copy_whole(self, whole: Tensor) -> None:
        """Fills this shard from the full tensor."""
        if self.data.numel():
            self.copy_rows(whole[self.rows.start : self.rows.stop] if whole.ndim else whole)


def keep_storage(parameter: Tensor, earlier: Tensor) -> None:
    """Turns an assignment to `parameter.data` into an in-place write, since shards are views of the `earlier` data."""
    if parameter.data_ptr() != earlier.data_ptr():
        parameter.data = earlier.copy_(parameter.data)
