"""Maps the cached tokens of a corpus back to the files and records that they were read from."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import IO

import numpy as np

from raynpu.data.text.encoding import Encoded
from raynpu.data.text.reading.files import files_of
from raynpu.errors import InputError

# For each document: the token after its last, its file's index, and its place there. A whole file has no unit.
_ROW = np.dtype([("end", "<i8"), ("file", "<i4"), ("unit", "S4"), ("number", "<i8")])
_MOST_NAMED = 20


def recording_places(encoded: Iterable[Encoded], table: IO[bytes]) -> Iterator[Encoded]:
    """Yields the batches, and writes a row to `table` for each of their documents."""
    written = 0
    for batch in encoded:
        rows = np.zeros(len(batch.ends), _ROW)
        rows["end"] = written + np.array(batch.ends, np.int64)
        rows["file"] = batch.file
        if batch.places:
            rows["unit"], rows["number"] = zip(*map(str.split, batch.places), strict=True)
        table.write(rows.tobytes())
        written += len(batch.tokens)
        yield batch


@dataclass(frozen=True)
class Places:
    """Describes ranges of a corpus's tokens to the user."""

    # The corpus's file, glob or prefix.
    path: str
    # The file that `recording_places` wrote. Token files have none.
    table: str | None = None

    def describe(self, spans: list[tuple[int, int]]) -> str:
        """Returns where the tokens from each start up to its stop were read, such as `a.jsonl, lines 3 to 5, 9`."""
        if self.table:
            # The cache or the corpus may have been deleted since the job began.
            with suppress(OSError, ValueError, InputError, IndexError):
                return _describe_records(np.memmap(self.table, _ROW, "r"), files_of(self.path), spans)
        return f"{self.path}, tokens " + ", ".join(f"{start} to {stop - 1}" for start, stop in spans)


def _describe_records(rows: np.ndarray, files: list[str], spans: list[tuple[int, int]]) -> str:
    ends = rows["end"]
    touched: set[int] = set()
    for start, stop in spans:
        first, last = np.searchsorted(ends, [start, stop - 1], side="right")
        touched.update(range(first, last + 1))
    parts = []
    for file, group in groupby(sorted(touched), lambda index: int(rows["file"][index])):
        indices = list(group)
        if unit := rows["unit"][indices[0]].decode():
            numbers = sorted(set(rows["number"][indices].tolist()))
            parts.append(f"{files[file]}, {unit}{'s' if len(numbers) > 1 else ''} {_ranges(numbers)}")
            continue
        begin = int(ends[indices[0] - 1]) if indices[0] else 0
        size = int(ends[indices[0]]) - begin
        first = max(spans[0][0] - begin, 0)
        last = min(spans[-1][1] - begin, size) - 1
        parts.append(f"{files[file]}, tokens {first} to {last} of {size}")
    return _listed(parts, "; ")


def _ranges(numbers: list[int]) -> str:
    """Lists ascending numbers, with each run of consecutive ones as a range."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return _listed([f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs], ", ")


def _listed(parts: list[str], separator: str) -> str:
    return separator.join(parts[:_MOST_NAMED]) + (" and more" if len(parts) > _MOST_NAMED else "")
