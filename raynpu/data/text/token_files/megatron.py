"""Reads and writes Megatron's `.bin`/`.idx` token files, which GPT-NeoX reads too."""

import fcntl
import os
import struct
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from raynpu.data.remote.array import Array, RemoteArray
from raynpu.errors import InputError
from raynpu.storage import Location

MAGIC = b"MMIDIDX\0\0"
# The magic, the version, the type code, the number of sequences and the length of the document index.
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# The index holds lengths in 32 bits, so a longer document becomes several sequences.
_LONGEST_SEQUENCE = 2**31 - 1
_INDEX_BLOCK_BYTES = 1 << 22
# Takes the finished `.bin` file, and returns the content of further files to write with the pair, by suffix.
SidecarFiles = Callable[[Path], dict[str, bytes]]


@dataclass(frozen=True)
class TokenFile:
    """An opened `.bin`/`.idx` pair, with all its tokens as one array."""

    tokens: Array
    sequences: int
    documents: int
    # Each sequence's first byte, and each document's first sequence.
    offsets: Array
    first_sequences: Array

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        """Returns the sorted, distinct token indices from `start` up to `stop` at which a document begins."""
        size = self.tokens.itemsize
        first, last = _range_of(self.offsets, start * size, stop * size)
        if first == last:
            return np.zeros(0, np.int64)
        begin, end = _range_of(self.first_sequences, first, last)
        sequences = np.asarray(self.first_sequences[begin:end])
        return np.unique(np.asarray(self.offsets[first:last])[sequences - first] // size)


class PairFile(NamedTuple):
    """A `.bin` or an `.idx` file, on a disk or on S3."""

    name: str
    size: int
    # Takes a dtype, a byte offset and a number of items, and returns that array of the file.
    array: Callable[[np.dtype, int, int], Array]


def _range_of(ascending: Array, low: int, high: int) -> tuple[int, int]:
    """Returns the range of indices whose values are at least `low` and below `high`."""
    if isinstance(ascending, RemoteArray):
        first = ascending.bisect_left(low)
        return first, ascending.bisect_left(high, near=first)
    return bisect_left(ascending, low), bisect_left(ascending, high)


def prefix_of(path: str) -> str | None:
    """Returns the prefix of the pair that `path` names, by its prefix or by either file, or None for another path."""
    if path.endswith((".bin", ".idx")):
        return path[:-4]
    if not os.path.isfile(path) and any(os.path.exists(path + end) for end in (".bin", ".idx")):
        return path
    return None


def open_pair(prefix: str) -> TokenFile:
    """Memory-maps a pair on a disk. The time taken does not depend on the files' size."""
    try:
        return read_pair(_mapped(prefix + ".idx"), _mapped(prefix + ".bin"))
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or prefix}: {error.strerror}. A token file is a .bin with its .idx."
        ) from None


def read_pair(index: PairFile, data: PairFile, check_order: bool = True) -> TokenFile:
    """Checks a pair and returns its arrays. Reads a bounded part of the index, and none of the tokens."""
    header = np.asarray(index.array(np.dtype("u1"), 0, _HEADER.size)).tobytes() if index.size >= _HEADER.size else b""
    if not header.startswith(MAGIC):
        raise InputError(f"{index.name} is not a Megatron index: it lacks the MMIDIDX header.")
    _, version, code, sequences, documents = _HEADER.unpack(header)
    if version != 1 or code not in _DTYPES:
        raise InputError(
            f"{index.name} has version {version} and type code {code}; only version 1 with integers is read."
        )
    needed = _HEADER.size + 12 * sequences + 8 * documents
    if index.size < needed:
        raise InputError(f"{index.name} is truncated: it has {index.size:,} bytes of {needed:,}.")
    if not sequences:
        raise InputError(f"{index.name} is empty.")
    dtype = np.dtype(_DTYPES[code])
    lengths = index.array(np.dtype("<i4"), _HEADER.size, sequences)
    offsets = index.array(np.dtype("<i8"), _HEADER.size + 4 * sequences, sequences)
    if check_order and not _are_contiguous(lengths, offsets, dtype.itemsize):
        raise InputError(f"{index.name} is damaged: its sequences do not follow each other.")
    expected = int(offsets[-1]) + int(lengths[-1]) * dtype.itemsize
    if data.size != expected:
        state = "truncated" if data.size < expected else "too long"
        raise InputError(f"{data.name} is {state}: it has {data.size:,} bytes, and its index describes {expected:,}.")
    if not data.size:
        raise InputError(f"{data.name} is empty.")
    if data.size % dtype.itemsize:
        raise InputError(f"{index.name} is damaged: its last sequence begins inside a token.")
    start = _HEADER.size + 12 * sequences
    first_sequences = index.array(np.dtype("<i8"), start, documents) if documents else np.zeros(0, np.int64)
    tokens = data.array(dtype, 0, data.size // dtype.itemsize)
    return TokenFile(tokens, sequences, max(documents - 1, 0), offsets, first_sequences)


def _mapped(path: str) -> PairFile:
    return PairFile(path, os.path.getsize(path), lambda dtype, offset, n: np.memmap(path, dtype, "r", offset, (n,)))


def _are_contiguous(lengths: Array, offsets: Array, itemsize: int) -> bool:
    """Returns whether each sequence starts where the one before it ends, judging by a sample of them."""
    sampled = np.unique(np.linspace(0, len(lengths) - 1, 64).astype(np.int64))[:-1]
    sizes = lengths[sampled].astype(np.int64) * itemsize
    are_adjacent = (offsets[sampled] + sizes == offsets[sampled + 1]).all()
    return bool(are_adjacent and offsets[0] == 0 and lengths[-1] >= 0 and (sizes >= 0).all())


def dtype_for(vocabulary: int) -> np.dtype:
    """Returns the smallest type that token files use for a vocabulary of this size."""
    if vocabulary <= 1 << 8:
        return np.dtype("u1")
    if vocabulary <= 1 << 16:
        return np.dtype("<u2")
    return np.dtype("<i4")


class Writer:
    """Appends tokens to a `.bin` file. The index is built in temporary files, so that memory stays bounded."""

    def __init__(self, dtype: np.dtype, data: IO[bytes], columns: list[IO[bytes]]) -> None:
        self.tokens = self.documents = self._sequences = self._document_start = 0
        self._dtype = dtype
        self._data = data
        self._columns = columns
        columns[2].write(struct.pack("<q", 0))

    def add(self, tokens: np.ndarray, ends: Iterable[int]) -> None:
        """Appends tokens. `ends` are the indices in `tokens` at which a document ends. Empty documents are left out."""
        self._data.write(np.ascontiguousarray(tokens, self._dtype).data)
        for end in ends:
            self._end_document(self.tokens + end)
        self.tokens += len(tokens)

    def _end_document(self, end: int) -> None:
        if end == self._document_start:
            return
        lengths, offsets, documents = self._columns
        for start in range(self._document_start, end, _LONGEST_SEQUENCE):
            lengths.write(struct.pack("<i", min(end - start, _LONGEST_SEQUENCE)))
            offsets.write(struct.pack("<q", start * self._dtype.itemsize))
            self._sequences += 1
        documents.write(struct.pack("<q", self._sequences))
        self.documents = self.documents + 1
        self._document_start = end

    def index(self) -> Iterator[bytes]:
        """Ends the last document, and yields the bytes of the `.idx` file."""
        self._end_document(self.tokens)
        code = next(code for code, name in _DTYPES.items() if np.dtype(name) == self._dtype)
        yield _HEADER.pack(MAGIC, 1, code, self._sequences, self.documents + 1)
        for column in self._columns:
            column.seek(0)
            while block := column.read(_INDEX_BLOCK_BYTES):
                yield block


@contextmanager
def writing(prefix: str, dtype: np.dtype, beside: SidecarFiles | None = None) -> Iterator[Writer]:
    """Yields a writer for a new pair. An existing pair stays until the new one is complete; the index appears last."""
    draft = Path(f"{prefix}.bin.partial")
    index = Path(f"{prefix}.idx")
    draft.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as files:
        data = files.enter_context(draft.open("ab"))
        try:
            fcntl.flock(data, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another process is writing {prefix}.") from None
        files.callback(draft.unlink, missing_ok=True)
        data.truncate(0)
        writer = Writer(dtype, data, [files.enter_context(tempfile.TemporaryFile(dir=draft.parent)) for _ in range(3)])
        yield writer
        data.flush()
        os.fsync(data.fileno())
        contents = {end: [content] for end, content in beside(draft).items()} if beside else {}
        drafts = {".bin": draft}
        for end, parts in (*contents.items(), (".idx", writer.index())):
            drafts[end] = Path(f"{prefix}{end}.partial")
            files.callback(drafts[end].unlink, missing_ok=True)
            Location.parse(drafts[end]).write(parts)
        index.unlink(missing_ok=True)
        for end, path in drafts.items():
            path.replace(f"{prefix}{end}")
