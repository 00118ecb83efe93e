"""Opens Megatron token files that are on S3."""

from __future__ import annotations

from functools import partial

from raynpu.config.paths import cache_folder
from raynpu.data.remote.array import RemoteArray, RemoteFile
from raynpu.data.remote.block_cache import BlockCache
from raynpu.data.remote.client import MissingObject, S3Client, Server, changed_error, resolve_address
from raynpu.data.text.schema import DataConfig
from raynpu.data.text.token_files import megatron
from raynpu.errors import InputError
from raynpu.storage import without_options


class S3TokenFiles:
    """Opens a run's token files on S3. Corpora on the same server share a client."""

    def __init__(self, data: DataConfig) -> None:
        self._data = data
        self._clients: dict[Server, S3Client] = {}
        self._cache: BlockCache | None = None

    def open(self, address: str, wanted: str | None = None) -> tuple[megatron.TokenFile, str]:
        """Returns the pair and its version. A rank passes the version that the driver has checked as `wanted`."""
        server, bucket, key = resolve_address(address)
        if "*" in key or "[" in key:
            raise InputError(
                f"{without_options(address)} is a glob. On S3, list the token files: data.train=[first, second]."
            )
        prefix = _prefix_of(key)
        client = self._clients.setdefault(server, S3Client(server, self._data.outage_timeout_s))
        try:
            objects = [client.find(bucket, prefix + end) for end in (".idx", ".bin")]
        except MissingObject as error:
            raise InputError(
                f"{error} A corpus on S3 must be a token file, which is a .bin with its .idx. "
                "`raynpu prepare` makes one from raw text on a disk."
            ) from None
        version = " ".join(found.etag for found in objects)
        if wanted not in (None, version):
            raise changed_error(f"s3://{bucket}/{prefix}")
        self._cache = self._cache or BlockCache(cache_folder() / "s3-blocks", int(self._data.cache_gb * 1e9))
        index, tokens = (_as_pair_file(RemoteFile(client, found, self._cache)) for found in objects)
        return megatron.read_pair(index, tokens, check_order=wanted is None), version

    def read_sidecar(self, address: str, ending: str, most_bytes: int) -> bytes | None:
        """Returns a small file that has an opened pair's prefix, or None if there is none."""
        server, bucket, key = resolve_address(address)
        client = self._clients[server]
        try:
            found = client.find(bucket, _prefix_of(key) + ending)
        except InputError:
            # Without permission to list the bucket, S3 reports a missing key as forbidden.
            return None
        return client.read(found, 0, min(found.size, most_bytes)) if found.size else b""


def _prefix_of(key: str) -> str:
    return key[:-4] if key.endswith((".bin", ".idx")) else key


def _as_pair_file(file: RemoteFile) -> megatron.PairFile:
    return megatron.PairFile(file.name, file.size, partial(RemoteArray, file.read))
