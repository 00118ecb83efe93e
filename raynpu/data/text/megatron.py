"""Megatron's `.bin`/`.idx` token files, which GPT-NeoX reads too."""

import fcntl
import os
import struct
import tempfile
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from raynpu.errors import InputError
from raynpu.storage import Location

MAGIC = b"MMIDIDX\0\0"
# The magic, the version, the type code, the number of sequences and the length of the document index.
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# The index holds lengths in 32 bits, so a longer document becomes several sequences.
_LONGEST_SEQUENCE = 2**31 - 1
_INDEX_BLOCK_BYTES = 1 << 22


@dataclass(frozen=True)
class TokenFile:
    tokens: np.ndarray
    sequences: int
    documents: int
    # Each sequence's first byte, and each document's first sequence.
    offsets: np.ndarray
    first_sequences: np.ndarray

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        """The places from `start` up to `stop` at which a document begins, ascending and each once."""
        size = self.tokens.itemsize
        first, last = (bisect_left(self.offsets, place * size) for place in (start, stop))
        begin, end = (bisect_left(self.first_sequences, sequence) for sequence in (first, last))
        return np.unique(self.offsets[first:last][self.first_sequences[begin:end] - first] // size)


def prefix_of(path: str) -> str | None:
    """The pair that `path` names, by its prefix or by either of its files."""
    if path.endswith((".bin", ".idx")):
        return path[:-4]
    if not os.path.isfile(path) and any(os.path.exists(path + end) for end in (".bin", ".idx")):
        return path
    return None


def open_pair(prefix: str) -> TokenFile:
    """Maps the tokens as one stream. The time taken does not grow with the files."""
    index, data = prefix + ".idx", prefix + ".bin"
    try:
        with open(index, "rb") as file:
            header = file.read(_HEADER.size)
        data_size = os.path.getsize(data)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename}: {error.strerror}. A token file is a .bin with its .idx."
        ) from None
    if len(header) < _HEADER.size or not header.startswith(MAGIC):
        raise InputError(f"{index} is not a Megatron index: it lacks the MMIDIDX header.")
    _, version, code, sequences, documents = _HEADER.unpack(header)
    if version != 1 or code not in _DTYPES:
        raise InputError(f"{index} has version {version} and type code {code}; only version 1 with integers is read.")
    needed = _HEADER.size + 12 * sequences + 8 * documents
    if os.path.getsize(index) < needed:
        raise InputError(f"{index} is truncated: it has {os.path.getsize(index):,} bytes of {needed:,}.")
    if not sequences:
        raise InputError(f"{index} is empty.")
    dtype = np.dtype(_DTYPES[code])
    lengths = np.memmap(index, "<i4", "r", _HEADER.size, (sequences,))
    offsets = np.memmap(index, "<i8", "r", _HEADER.size + 4 * sequences, (sequences,))
    sampled = np.unique(np.linspace(0, sequences - 1, 64).astype(np.int64))[:-1]
    ends = offsets[sampled] + lengths[sampled].astype(np.int64) * dtype.itemsize
    if offsets[0] != 0 or lengths[-1] < 0 or (lengths[sampled] < 0).any() or (ends != offsets[sampled + 1]).any():
        raise InputError(f"{index} is damaged: its sequences do not follow each other.")
    expected = int(offsets[-1]) + int(lengths[-1]) * dtype.itemsize
    if data_size != expected:
        state = "truncated" if data_size < expected else "too long"
        raise InputError(f"{data} is {state}: it has {data_size:,} bytes, and its index describes {expected:,}.")
    if not data_size:
        raise InputError(f"{data} is empty.")
    start = _HEADER.size + 12 * sequences
    first_sequences = np.memmap(index, "<i8", "r", start, (documents,)) if documents else np.zeros(0, np.int64)
    return TokenFile(np.memmap(data, dtype, "r"), sequences, max(documents - 1, 0), offsets, first_sequences)


def dtype_for(vocabulary: int) -> np.dtype:
    if vocabulary <= 1 << 8:
        return np.dtype("u1")
    if vocabulary <= 1 << 16:
        return np.dtype("<u2")
    return np.dtype("<i4")


class Writer:
    """Keeps the index's columns in files, so that memory does not grow with the corpus."""

    def __init__(self, dtype: np.dtype, data: IO[bytes], columns: list[IO[bytes]]) -> None:
        self.tokens = self.documents = self._sequences = self._document_start = 0
        self._dtype, self._data, self._columns = dtype, data, columns
        columns[2].write(struct.pack("<q", 0))

    def add(self, tokens: np.ndarray, ends: Iterable[int]) -> None:
        """`ends` are the places in `tokens` at which a document ends. An empty document is left out."""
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
        self.documents, self._document_start = self.documents + 1, end

    def index(self) -> Iterator[bytes]:
        self._end_document(self.tokens)
        code = next(code for code, name in _DTYPES.items() if np.dtype(name) == self._dtype)
        yield _HEADER.pack(MAGIC, 1, code, self._sequences, self.documents + 1)
        for column in self._columns:
            column.seek(0)
            while block := column.read(_INDEX_BLOCK_BYTES):
                yield block


@contextmanager
def writing(prefix: str, dtype: np.dtype) -> Iterator[Writer]:
    """An earlier pair stays until the new one is whole, and the index appears last."""
    draft, index = Path(f"{prefix}.bin.partial"), Path(f"{prefix}.idx")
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
        index.unlink(missing_ok=True)
        draft.replace(f"{prefix}.bin")
        Location.parse(index).write(writer.index())
