"""An array in a remote file, which behaves like a memory map as far as token files need."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import numpy as np

from raynpu.data.remote.block_cache import BLOCK_BYTES, BlockCache
from raynpu.data.remote.client import S3Client, S3Object
from raynpu.data.remote.concurrency import map_concurrently


class RemoteFile:
    """One version of an S3 object, which is read through the node's block cache."""

    def __init__(self, client: S3Client, source: S3Object, cache: BlockCache) -> None:
        self._client = client
        self._source = source
        self._cache = cache
        self.name = str(source)
        self.size = source.size
        # The cache key includes the ETag, so the blocks of a replaced object are never used.
        self._identity = repr((client.server.endpoint, self.name, source.etag, source.size)).encode()

    def read(self, start: int, stop: int) -> bytes:
        """Returns the bytes from `start` up to `stop`, with at most one request."""
        stop = min(stop, self.size)
        if start >= stop:
            return b""
        numbers = range(start // BLOCK_BYTES, (stop - 1) // BLOCK_BYTES + 1)
        sizes = {number: min(BLOCK_BYTES, self.size - number * BLOCK_BYTES) for number in numbers}
        blocks = self._cache.get(self._identity, sizes)
        if missing := [number for number in numbers if number not in blocks]:
            blocks |= self._fetch(range(missing[0], missing[-1] + 1))
        skipped = numbers.start * BLOCK_BYTES
        return b"".join(blocks[number] for number in numbers)[start - skipped : stop - skipped]

    def _fetch(self, numbers: range) -> dict[int, bytes]:
        data = self._client.read(self._source, numbers.start * BLOCK_BYTES, min(numbers.stop * BLOCK_BYTES, self.size))
        blocks = {number: data[i * BLOCK_BYTES : (i + 1) * BLOCK_BYTES] for i, number in enumerate(numbers)}
        self._cache.put(self._identity, blocks)
        return blocks


# The number of items that a search reads with one request.
_PAGE_ITEMS = 1024
# A search begins with this many halvings, whose pivots are the same for every value, and so are read only once.
_SHARED_HALVINGS = 8
_TRUSTED_INTERPOLATIONS = 4


class RemoteArray:
    """A one-dimensional array that is read lazily. A slice is another RemoteArray, and `np.asarray` reads the data."""

    def __init__(self, read: Callable[[int, int], bytes], dtype: np.dtype, offset: int, length: int) -> None:
        """`read(start, stop)` returns a range of the file's bytes. The array begins at the byte `offset`."""
        self._read = read
        self.dtype = dtype
        self._offset = offset
        self._length = length
        self.itemsize = dtype.itemsize
        self._pivots: dict[int, int] = {}

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int | slice | np.ndarray) -> Any:
        if isinstance(index, np.ndarray):
            return np.array(list(map_concurrently(self.__getitem__, index.tolist())), self.dtype)
        if not isinstance(index, slice):
            place = range(self._length)[index]
            return np.asarray(self[place : place + 1])[0]
        places = range(self._length)[index]
        if places.step != 1:
            raise IndexError("A remote array takes no step.")
        return RemoteArray(self._read, self.dtype, self._offset + places.start * self.itemsize, len(places))

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        data = self._read(self._offset, self._offset + self._length * self.itemsize)
        return np.frombuffer(data, self.dtype).astype(dtype or self.dtype)

    def __iter__(self) -> Iterator[np.generic]:
        return iter(np.asarray(self))

    def bisect_left(self, value: int, near: int | None = None) -> int:
        """Works as `bisect.bisect_left` does, in few requests.

        It is an interpolation search that reads a page around each guess. `near` is the first guess, if given.
        """
        if not self._length or value <= self._pivot(0):
            return 0
        if value > self._pivot(self._length - 1):
            return self._length
        # Throughout, the item at `low` is below the value, and the item at `high` is not.
        low, high = self._bracket(value)
        low_value = self._pivot(low)
        high_value = self._pivot(high)
        for probe in count():
            if high - low == 1:
                break
            if probe == 0 and near is not None:
                guess = min(max(near, low), high)
            elif probe < _TRUSTED_INTERPOLATIONS or probe % 2:
                guess = low + (high - low) * (value - low_value) // (high_value - low_value)
            else:
                # Halving bounds the search where the values grow unevenly.
                guess = (low + high) // 2
            first = max(guess - _PAGE_ITEMS // 2, low + 1)
            page = np.asarray(self[first : min(guess + _PAGE_ITEMS // 2, high)])
            below = int(np.searchsorted(page, value))
            if below:
                low = first + below - 1
                low_value = int(page[below - 1])
            if below < len(page):
                high = first + below
                high_value = int(page[below])
        return high

    def _bracket(self, value: int) -> tuple[int, int]:
        """Returns two indices around `value`, found by the first steps of a binary search, whose pivots are cached."""
        low = 0
        high = self._length - 1
        for _ in range(_SHARED_HALVINGS):
            if high - low <= _PAGE_ITEMS:
                break
            middle = (low + high) // 2
            low, high = (middle, high) if self._pivot(middle) < value else (low, middle)
        return low, high

    def _pivot(self, place: int) -> int:
        if place not in self._pivots:
            self._pivots[place] = int(self[place])
        return self._pivots[place]


Array = np.ndarray | RemoteArray
