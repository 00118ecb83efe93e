"""Copies and reads segments between nodes, a block at a time."""

import io
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

from raynpu.checkpoint.snapshots.segments import Segment

# Calls a method of another node's `SegmentFolder`, given the folder's name, the method's and the arguments. Raises
# OSError.
AskNode = Callable[..., Any]
_BLOCK_BYTES = 1 << 24


def send_copy(ask: AskNode, folder: str, segment: Segment, file: BinaryIO) -> None:
    for start in range(0, segment.size, _BLOCK_BYTES):
        # The other node reads an array straight from Ray's object store, where it would copy bytes first.
        ask(folder, "receive", segment, start, np.frombuffer(file.read(_BLOCK_BYTES), np.uint8))


def open_remote(ask: AskNode, folder: str, segment: Segment) -> BinaryIO:
    return _RemoteFile(lambda start, count: ask(folder, "read", segment, start, count))  # type: ignore[return-value]


class _RemoteFile(io.RawIOBase):
    def __init__(self, read_range: Callable[[int, int], bytes]) -> None:
        self._read_range = read_range
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        assert whence == io.SEEK_SET
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer)
        filled = 0
        while count := min(len(target) - filled, _BLOCK_BYTES):
            block = self._read_range(self._position + filled, count)
            target[filled : filled + len(block)] = block
            filled += len(block)
            if len(block) < count:
                break
        self._position += filled
        return filled
