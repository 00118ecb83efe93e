"""Megatron's `.bin`/`.idx` token files, which GPT-NeoX reads too."""

import os
import struct
from dataclasses import dataclass

import numpy as np

from raynpu.errors import InputError

MAGIC = b"MMIDIDX\0\0"
# The magic, the version, the type code, the number of sequences and the length of the document index.
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


@dataclass(frozen=True)
class TokenFile:
    tokens: np.ndarray
    sequences: int
    documents: int


def prefix_of(path: str) -> str | None:
    """The pair that `path` names, by its prefix or by either of its files."""
    if path.endswith((".bin", ".idx")):
        return path[:-4]
    return path if not os.path.isfile(path) and any(os.path.exists(path + end) for end in (".bin", ".idx")) else None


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
    some = np.unique(np.linspace(0, sequences - 1, 64).astype(np.int64))[:-1]
    ends = offsets[some] + lengths[some].astype(np.int64) * dtype.itemsize
    if offsets[0] != 0 or lengths[-1] < 0 or (lengths[some] < 0).any() or (ends != offsets[some + 1]).any():
        raise InputError(f"{index} is damaged: its sequences do not follow each other.")
    expected = int(offsets[-1]) + int(lengths[-1]) * dtype.itemsize
    if data_size != expected:
        state = "truncated" if data_size < expected else "too long"
        raise InputError(f"{data} is {state}: it has {data_size:,} bytes, and its index describes {expected:,}.")
    if not data_size:
        raise InputError(f"{data} is empty.")
    return TokenFile(np.memmap(data, dtype, "r"), sequences, max(documents - 1, 0))
