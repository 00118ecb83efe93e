"""A shard is a safetensors file of flat pieces, each under its tensor's name.

The safetensors library works on local files and on whole copies in memory. These read byte ranges and write from
the snapshot itself, on any filesystem, without holding the GIL.
"""

import json
import struct
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, Protocol

import torch
import xxhash

from raynpu.checkpoint.manifest import DamagedCheckpoint, DType, Manifest, ShardFile
from raynpu.distributed.meta_init import LazyWeights
from raynpu.distributed.tensor_shard import TensorShard
from raynpu.storage import Location

DTYPES: dict[DType, torch.dtype] = {
    "F32": torch.float32,
    "F64": torch.float64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_BLOCK_BYTES = 1 << 24
# A process may commonly have 1,024 open, and a checkpoint may have as many shards.
_MOST_OPEN_FILES = 256


class ShardFolder(Protocol):
    """A checkpoint's folder, or a snapshot in the nodes' memory."""

    def open_entry(self, name: str) -> Any: ...


def shard_blocks(tensors: dict[str, torch.Tensor]) -> Iterator[memoryview]:
    """The bytes of a shard of these flat host tensors."""
    # The widest types go first, so that every tensor in the file is aligned.
    ordered = sorted((item for item in tensors.items() if item[1].numel()), key=lambda item: -item[1].itemsize)
    header, size = {}, 0
    for name, tensor in ordered:
        offsets = [size, size := size + tensor.nbytes]
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": [tensor.numel()], "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield memoryview(struct.pack("<Q", len(text)) + text)
    for part in (_bytes_of(tensor) for _, tensor in ordered):
        for start in range(0, len(part), _BLOCK_BYTES):
            yield part[start : start + _BLOCK_BYTES]


def write_shard(target: Location, tensors: dict[str, torch.Tensor]) -> ShardFile:
    checksum, sizes = xxhash.xxh3_64(), []

    def blocks() -> Iterator[memoryview]:
        for block in shard_blocks(tensors):
            checksum.update(block)
            sizes.append(len(block))
            yield block

    target.write(blocks())
    return ShardFile(name=target.name, size=sum(sizes), xxh3_64=checksum.hexdigest())


def checksum_of(file: Any) -> str:
    checksum = xxhash.xxh3_64()
    while block := file.read(_BLOCK_BYTES):
        checksum.update(block)
    return checksum.hexdigest()


def verify_shards(folder: Location, files: Iterable[ShardFile]) -> None:
    for shard in files:
        with folder.open_entry(shard.name) as file:
            if checksum_of(file) != shard.xxh3_64:
                raise DamagedCheckpoint(f"{folder} is damaged: {shard.name} does not match its checksum")


def fill(pieces: Iterable[TensorShard], folder: ShardFolder, manifest: Manifest) -> None:
    """Overwrite each piece with its stored values. Only the rows that the pieces touch are read."""
    with closing(_Reader(folder, manifest)) as reader:
        for piece in (piece for piece in pieces if piece.data.numel()):
            stored = manifest.tensors[piece.name]
            if stored.column_blocks == piece.column_blocks:
                piece.data.copy_(reader.read(piece.name, piece.start, piece.data.numel()).view(piece.data.shape))
                continue
            # Another degree of tensor parallelism cut the columns, so whole rows are put together first.
            (height, width), rows = stored.shape, piece.rows
            width //= stored.column_blocks
            starts = [(block * height + rows.start) * width for block in range(stored.column_blocks)]
            piece.copy_rows(
                torch.cat([reader.read(piece.name, s, len(rows) * width).view(-1, width) for s in starts], 1)
            )


class _Reader:
    def __init__(self, folder: ShardFolder, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        self._opened: dict[str, Any] = {}
        # For each shard, where each tensor's bytes begin.
        self._offsets: dict[str, dict[str, int]] = {}

    def read(self, name: str, first: int, count: int) -> torch.Tensor:
        stored = self._manifest.tensors[name]
        values = torch.empty(count, dtype=DTYPES[stored.dtype])
        for index, start, stop in (piece for run in stored.runs for piece in run.within(first, first + count)):
            low, high, shard = max(start, first), min(stop, first + count), self._manifest.files[index].name
            file = self._open(shard)
            file.seek(self._offsets[shard][name] + (low - start) * values.itemsize)
            target = _bytes_of(values[low - first : high - first])
            if file.readinto(target) != len(target):
                raise DamagedCheckpoint(f"{self._folder} is damaged: {shard} ends too early")
        return values

    def close(self) -> None:
        while self._opened:
            self._opened.popitem()[1].close()

    def _open(self, shard: str) -> Any:
        if shard not in self._opened:
            if len(self._opened) >= _MOST_OPEN_FILES:
                self._opened.popitem()[1].close()
            self._opened[shard] = self._folder.open_entry(shard)
        file = self._opened[shard]
        if shard not in self._offsets:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(length))
            self._offsets[shard] = {name: 8 + length + entry["data_offsets"][0] for name, entry in header.items()}
        return file


def fill_with_weights(pieces: list[TensorShard], folder: Location, manifest: Manifest) -> None:
    """As `fill`, with the weights that the run is judged by: the moving average, where it kept one."""
    averaged = [replace(piece, name=piece.name.replace("model/", "ema/", 1)) for piece in pieces]
    chosen = [piece if piece.name in manifest.tensors else live for piece, live in zip(averaged, pieces, strict=True)]
    fill(chosen, folder, manifest)


def read_weights(folder: Location, manifest: Manifest) -> LazyWeights:
    """The model's whole tensors, by the names that its `state_dict` uses."""
    verify_shards(folder, manifest.files)
    stored = manifest.weights()

    def read(name: str) -> torch.Tensor:
        whole = torch.empty(stored[name].shape, dtype=DTYPES[stored[name].dtype])
        fill_with_weights([TensorShard(f"model/{name}", stored[name].shape, whole)], folder, manifest)
        return whole

    return LazyWeights(stored, read)


def _bytes_of(flat: torch.Tensor) -> memoryview:
    return flat.view(torch.uint8).numpy().data
