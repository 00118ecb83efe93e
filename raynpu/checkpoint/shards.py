"""A shard is a safetensors file of flat pieces, each under its tensor's name.

The safetensors library works on local files and on whole copies in memory. These read byte ranges and write from
the snapshot itself, on any filesystem, without holding the GIL.
"""

import json
import struct
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import xxhash

from raynpu.checkpoint.manifest import DamagedCheckpoint, DType, Manifest, ShardFile
from raynpu.distributed.pieces import Piece
from raynpu.distributed.unfilled import LazyWeights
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


def write_shard(target: Location, tensors: dict[str, torch.Tensor]) -> ShardFile:
    header, size = {}, 0
    for name, tensor in tensors.items():
        offsets = [size, size := size + tensor.nbytes]
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": [tensor.numel()], "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    checksum = xxhash.xxh3_64()

    def blocks() -> Iterator[Any]:
        for part in (memoryview(struct.pack("<Q", len(text)) + text), *map(_bytes_of, tensors.values())):
            for start in range(0, len(part), _BLOCK_BYTES):
                checksum.update(block := part[start : start + _BLOCK_BYTES])
                yield block

    target.write(blocks())
    return ShardFile(name=target.name, size=8 + len(text) + size, xxh3_64=checksum.hexdigest())


def verify_shards(folder: Location, files: Iterable[ShardFile]) -> None:
    for shard in files:
        checksum = xxhash.xxh3_64()
        with (folder / shard.name).open() as file:
            while block := file.read(_BLOCK_BYTES):
                checksum.update(block)
        if checksum.hexdigest() != shard.xxh3_64:
            raise DamagedCheckpoint(f"{folder} is damaged: {shard.name} does not match its checksum")


def fill(pieces: Iterable[Piece], folder: Location, manifest: Manifest) -> None:
    """Overwrite each piece with its stored values. Only the rows that the pieces touch are read."""
    with _Reader(folder, manifest) as reader:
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


class _Reader(ExitStack):
    def __init__(self, folder: Location, manifest: Manifest) -> None:
        super().__init__()
        self._folder, self._manifest = folder, manifest
        self._opened: dict[str, tuple[Any, dict[str, Any], int]] = {}

    def read(self, name: str, first: int, count: int) -> torch.Tensor:
        stored = self._manifest.tensors[name]
        values = torch.empty(count, dtype=DTYPES[stored.dtype])
        for index, start, stop in stored.pieces:
            low, high, shard = max(start, first), min(stop, first + count), self._manifest.files[index].name
            if low < high:
                file, header, body = self._open(shard)
                file.seek(body + header[name]["data_offsets"][0] + (low - start) * values.itemsize)
                target = _bytes_of(values[low - first : high - first])
                if file.readinto(target) != len(target):
                    raise DamagedCheckpoint(f"{self._folder} is damaged: {shard} ends too early")
        return values

    def _open(self, shard: str) -> tuple[Any, dict[str, Any], int]:
        if shard not in self._opened:
            file = self.enter_context((self._folder / shard).open())
            (length,) = struct.unpack("<Q", file.read(8))
            self._opened[shard] = file, json.loads(file.read(length)), 8 + length
        return self._opened[shard]


def fill_with_weights(pieces: list[Piece], folder: Location, manifest: Manifest) -> None:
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
        fill_with_weights([Piece(f"model/{name}", stored[name].shape, whole)], folder, manifest)
        return whole

    return LazyWeights(stored, read)


def _bytes_of(flat: torch.Tensor) -> memoryview:
    return flat.view(torch.uint8).numpy().data
