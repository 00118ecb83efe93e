"""Reads a compressed stream up to the very byte at which it is damaged or cut."""

import io
import os
from contextlib import suppress
from typing import Any

import pyarrow

# What pyarrow takes from the file at a time.
_INPUT_BYTES = 1 << 16


class TolerantDecompressor(io.RawIOBase):
    """Ends early, with `damage` set, where pyarrow would raise and lose what it had decompressed."""

    def __init__(self, path: str, stored: Any, codec: str) -> None:
        self._path = path
        self._stored = stored
        self._codec = codec
        self._stream = pyarrow.CompressedInputStream(stored, codec)
        self._delivered = 0
        self._rest: io.BytesIO | None = None
        self.damage: str | None = None if stored.size() else "the file is empty"

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._rest is not None:
            return self._rest.readinto(buffer)
        try:
            count = int(self._stream.readinto(buffer))
        except OSError as error:
            # The disk's own errors have a number, and say nothing about the file.
            if error.errno:
                raise
            self.damage = str(error).strip().splitlines()[0].rstrip(".")
            self._rest = io.BytesIO(self._replay(self._stored.tell() - _INPUT_BYTES))
            return self._rest.readinto(buffer)
        self._delivered += count
        return count

    def _replay(self, bytewise_from: int) -> bytes:
        """Goes through the stream again, and through its last stretch byte by byte."""
        rest = bytearray()
        with _BytewiseFile(os.fsencode(self._path)) as file, suppress(OSError):
            file.bytewise_from = bytewise_from
            stream = pyarrow.CompressedInputStream(pyarrow.PythonFile(file, "r"), self._codec)
            left = self._delivered
            while left and (skipped := len(stream.read(min(left, 1 << 20)))):
                left -= skipped
            while byte := stream.read(1):
                rest += byte
        return bytes(rest)


class _BytewiseFile(io.FileIO):
    """Returns one byte for each read from the offset `bytewise_from` on."""

    bytewise_from = 0

    def read(self, size: int | None = -1) -> bytes:
        return super().read(max(min(size or 1, self.bytewise_from - self.tell()), 1))
