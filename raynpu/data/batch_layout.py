"""Splits a global batch over ranks and micro-batches."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BatchLayout:
    """The split of `batch_size` samples over `workers` ranks, into micro-batches of at most `micro_batch_limit`."""

    batch_size: int
    workers: int
    micro_batch_limit: int | None = None

    @property
    def largest_share(self) -> int:
        return -(-self.batch_size // self.workers)

    @property
    def micro_batches(self) -> int:
        """The number of micro-batches in a step. It is the same on every rank, since ZeRO communicates in each."""
        return -(-self.largest_share // (self.micro_batch_limit or self.largest_share))

    @property
    def micro_batch_size(self) -> int:
        return -(-self.largest_share // self.micro_batches)

    @property
    def has_fillers(self) -> bool:
        """Whether some rank has fewer samples than micro-batches."""
        return self.batch_size // self.workers < self.micro_batches

    def slots(self, rank: int) -> list[range]:
        """Returns the rank's indices in the global batch, one range for each micro-batch. A range may be empty."""
        share = _part(range(self.batch_size), rank, self.workers)
        return [_part(share, index, self.micro_batches) for index in range(self.micro_batches)]


def _part(whole: range, index: int, parts: int) -> range:
    return whole[index * len(whole) // parts : (index + 1) * len(whole) // parts]
