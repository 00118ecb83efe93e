"""A node's cache of remote files: one sparse file of fixed slots, which all its processes share without a lock.

Each block has one slot, and overwrites what was there, so the file never outgrows its limit. A slot begins with a
checksum of the block's identity and bytes. An empty, half-written or overwritten slot is therefore a miss.
"""

import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

import xxhash

_SLOT_BYTES = 4096
_CHECKSUM_BYTES = 16
BLOCK_BYTES = _SLOT_BYTES - _CHECKSUM_BYTES
# This much is left free for checkpoints and logs, which may share the disk.
_SPARE_DISK_BYTES = 1 << 30


class BlockCache:
    """The cache file, of at most `limit_bytes`. An `identity` names one version of one remote file."""

    def __init__(self, path: Path, limit_bytes: int) -> None:
        self._path = path
        self._slots = limit_bytes // _SLOT_BYTES
        # Only the process that opened the cache warns, and only once. A loader process has no way to show a warning.
        self._pid_that_warns: int | None = os.getpid()
        with suppress(OSError):
            if path.stat().st_size > limit_bytes:
                os.truncate(path, self._slots * _SLOT_BYTES)

    def get(self, identity: bytes, sizes: dict[int, int]) -> dict[int, bytes]:
        """Returns the requested blocks that are cached. `sizes` maps each block's number to its length."""
        found = {}
        # The file is opened for each use, so that deleting it frees its space at once.
        with suppress(OSError), open(self._path, "rb", buffering=0) as file:
            for number, size in sizes.items() if self._slots else ():
                slot = os.pread(file.fileno(), _CHECKSUM_BYTES + size, self._offset(identity, number))
                checksum = slot[:_CHECKSUM_BYTES]
                block = slot[_CHECKSUM_BYTES:]
                if checksum == _checksum(identity, number, block):
                    found[number] = block
        return found

    def put(self, identity: bytes, blocks: dict[int, bytes]) -> None:
        """Stores blocks by number. A failed write only gives a warning, since it costs nothing but speed."""
        if not self._slots:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self._path.parent).free < _SPARE_DISK_BYTES:
                self._warn("its disk is nearly full")
                return
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                for number, block in blocks.items():
                    os.pwrite(descriptor, _checksum(identity, number, block) + block, self._offset(identity, number))
            finally:
                os.close(descriptor)
        except OSError as error:
            self._warn(error.strerror or str(error))

    def _offset(self, identity: bytes, number: int) -> int:
        # Consecutive slots, so that a file which fits never evicts its own blocks.
        return (xxhash.xxh3_64_intdigest(identity) + number) % self._slots * _SLOT_BYTES

    def _warn(self, reason: str) -> None:
        if self._pid_that_warns == os.getpid():
            self._pid_that_warns = None
            text = "What is read from S3 is not cached in %s: %s. RAYNPU_CACHE moves that folder."
            logging.getLogger("raynpu").warning(text, self._path.parent, reason)


def _checksum(identity: bytes, number: int, block: bytes) -> bytes:
    return xxhash.xxh3_128_digest(identity + block, seed=number)
