"""The index of which shard holds which elements of each tensor. Its size does not grow with the ranks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple


class Run(NamedTuple):
    """A range of a flattened tensor, from `start` to `stop`, that is stored as `pieces` of equal length.

    The pieces are in the files `file`, `file + stride`, and so on.
    """

    file: int
    start: int
    stop: int
    pieces: int = 1
    stride: int = 1

    @property
    def length(self) -> int:
        return (self.stop - self.start) // self.pieces

    @property
    def last_file(self) -> int:
        return self.file + (self.pieces - 1) * self.stride

    def within(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yields the file, start and stop of each piece that overlaps those elements."""
        length = self.length
        first = max((start - self.start) // length, 0)
        end = min(-((self.start - stop) // length), self.pieces)
        for number in range(first, end):
            yield self.file + number * self.stride, self.start + number * length, self.start + (number + 1) * length


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    column_blocks: int
    runs: list[Run]


Index = dict[str, Entry]


def merge(one: Index, other: Index) -> Index:
    """Returns the index of two sets of shards together."""
    merged = one | other
    for name in one.keys() & other.keys():
        merged[name] = one[name]._replace(runs=_joined(one[name].runs + other[name].runs))
    return merged


def _joined(runs: list[Run]) -> list[Run]:
    """Merges neighbouring runs wherever one run can describe both."""
    joined: list[Run] = []
    for run in sorted(runs, key=lambda run: run.start):
        if joined and _continues(last := joined[-1], run):
            joined[-1] = Run(last.file, last.start, run.stop, last.pieces + run.pieces, run.file - last.last_file)
        else:
            joined.append(run)
    return joined


def _continues(last: Run, run: Run) -> bool:
    stride = run.file - last.last_file
    keeps_stride = all(part.pieces == 1 or part.stride == stride for part in (last, run))
    return last.stop == run.start and last.length == run.length and stride > 0 and keeps_stride
