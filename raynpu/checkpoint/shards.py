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
    """Overwrite each piece with its stored values. Only the bytes that the pieces cover are read."""
    with ExitStack() as stack:
        opened: dict[int, tuple[Any, dict[str, Any], int]] = {}
        for piece in pieces:
            stored = manifest.tensors[piece.name]
            values = torch.empty(piece.data.numel(), dtype=DTYPES[stored.dtype])
            for index, start, stop in stored.pieces:
                first, last = max(start, piece.start), min(stop, piece.start + values.numel())
                if first >= last:
                    continue
                if index not in opened:
                    file = stack.enter_context((folder / manifest.files[index].name).open())
                    (length,) = struct.unpack("<Q", file.read(8))
                    opened[index] = file, json.loads(file.read(length)), 8 + length
                file, header, body = opened[index]
                file.seek(body + header[piece.name]["data_offsets"][0] + (first - start) * values.itemsize)
                target = _bytes_of(values[first - piece.start : last - piece.start])
                if file.readinto(target) != len(target):
                    raise DamagedCheckpoint(f"{folder} is damaged: {manifest.files[index].name} ends too early")
            piece.data.copy_(values.view(piece.data.shape))


def fill_with_weights(pieces: list[Piece], folder: Location, manifest: Manifest) -> None:
    """As `fill`, with the weights that the run is judged by: the moving average, where it kept one."""
    averaged = [replace(piece, name=piece.name.replace("model/", "ema/", 1)) for piece in pieces]
    chosen = [piece if piece.name in manifest.tensors else live for piece, live in zip(averaged, pieces, strict=True)]
    fill(chosen, folder, manifest)


def read_weights(folder: Location, manifest: Manifest) -> dict[str, torch.Tensor]:
    """The model's whole tensors, by the names that its `state_dict` uses."""
    verify_shards(folder, manifest.files)
    weights = {name: torch.empty(t.shape, dtype=DTYPES[t.dtype]) for name, t in manifest.weights().items()}
    fill_with_weights(
        [Piece(f"model/{name}", tuple(value.shape), value) for name, value in weights.items()], folder, manifest
    )
    return weights


def _bytes_of(flat: torch.Tensor) -> memoryview:
    return flat.view(torch.uint8).numpy().data
