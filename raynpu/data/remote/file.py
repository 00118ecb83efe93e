"""One version of an object on S3, read by range through the node's cache."""

from raynpu.data.remote.block_cache import BLOCK_BYTES, BlockCache
from raynpu.data.remote.client import S3Client, S3Object


class RemoteFile:
    def __init__(self, client: S3Client, source: S3Object, cache: BlockCache) -> None:
        self._client, self._source, self._cache = client, source, cache
        self.name, self.size = str(source), source.size
        # With the version in it, the blocks of a replaced object are never found again.
        self._identity = repr((client.server.endpoint, self.name, source.etag, source.size)).encode()

    def read(self, start: int, stop: int) -> bytes:
        """With at most one request."""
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
