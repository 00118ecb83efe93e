"""A shard file is a safetensors file that holds one flat slice of each tensor, under the tensor's name.

The safetensors library works on local files and on whole copies in memory. These read byte ranges and write from
the snapshot itself, on any filesystem, without holding the GIL.
"""

import json
import math
import struct
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, Protocol

import torch
import xxhash

from raynpu.checkpoint.manifest import DamagedCheckpoint, DType, Manifest, ShardFile
from raynpu.distributed.meta_init import RowWeights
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
# The usual limit is 1,024 open files, and a checkpoint may have as many shard files.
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
        offsets = [size, size + tensor.nbytes]
        size += tensor.nbytes
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": [tensor.numel()], "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield memoryview(struct.pack("<Q", len(text)) + text)
    for _, tensor in ordered:
        part = _bytes_of(tensor)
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
    for shard_file in files:
        with folder.open_entry(shard_file.name) as file:
            if checksum_of(file) != shard_file.xxh3_64:
                raise DamagedCheckpoint(f"{folder} is damaged: {shard_file.name} does not match its checksum")


def fill(shards: Iterable[TensorShard], folder: ShardFolder, manifest: Manifest) -> None:
    """Overwrite each tensor shard with its stored values. Only the rows that the shards touch are read."""
    with closing(_Reader(folder, manifest)) as reader:
        for shard in shards:
            if shard.data.numel() == 0:
                continue
            stored = manifest.tensors[shard.name]
            if stored.column_blocks == shard.column_blocks:
                shard.data.copy_(reader.read(shard.name, shard.start, shard.data.numel()).view(shard.data.shape))
                continue
            # It was saved under another degree of tensor parallelism, so whole rows are assembled first.
            (height, width), rows = stored.shape, shard.rows
            width //= stored.column_blocks
            starts = [(block * height + rows.start) * width for block in range(stored.column_blocks)]
            blocks = [reader.read(shard.name, start, len(rows) * width).view(-1, width) for start in starts]
            shard.copy_rows(torch.cat(blocks, 1))


class _Reader:
    def __init__(self, folder: ShardFolder, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        self._opened: dict[str, Any] = {}
        # For each shard file, where each tensor's bytes begin.
        self._offsets: dict[str, dict[str, int]] = {}

    def read(self, name: str, first: int, count: int) -> torch.Tensor:
        stored = self._manifest.tensors[name]
        values = torch.empty(count, dtype=DTYPES[stored.dtype])
        for run in stored.runs:
            for index, start, stop in run.within(first, first + count):
                low, high = max(start, first), min(stop, first + count)
                file_name = self._manifest.files[index].name
                file = self._open(file_name)
                file.seek(self._offsets[file_name][name] + (low - start) * values.itemsize)
                target = _bytes_of(values[low - first : high - first])
                if file.readinto(target) != len(target):
                    raise DamagedCheckpoint(f"{self._folder} is damaged: {file_name} ends too early")
        return values

    def close(self) -> None:
        while self._opened:
            self._opened.popitem()[1].close()

    def _open(self, file_name: str) -> Any:
        if file_name not in self._opened:
            if len(self._opened) >= _MOST_OPEN_FILES:
                self._opened.popitem()[1].close()
            self._opened[file_name] = self._folder.open_entry(file_name)
        file = self._opened[file_name]
        if file_name not in self._offsets:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(length))
            self._offsets[file_name] = {name: 8 + length + entry["data_offsets"][0] for name, entry in header.items()}
        return file


def fill_with_weights(shards: list[TensorShard], folder: Location, manifest: Manifest) -> None:
    """As `fill`, with the weights that are evaluated: the EMA's, where the run kept one."""
    chosen = []
    for shard in shards:
        ema_name = shard.name.replace("model/", "ema/", 1)
        chosen.append(replace(shard, name=ema_name) if ema_name in manifest.tensors else shard)
    fill(chosen, folder, manifest)


def read_weights(folder: Location, manifest: Manifest, verify: bool = True) -> RowWeights:
    """The model's tensors, by the names that its `state_dict` uses."""
    if verify:
        verify_shards(folder, manifest.files)
    stored = manifest.weights()

    def read(name: str, rows: range | None) -> torch.Tensor:
        shape = stored[name].shape
        values = torch.empty(shape if rows is None else (len(rows), *shape[1:]), dtype=DTYPES[stored[name].dtype])
        start = 0 if rows is None else rows.start * math.prod(shape[1:])
        fill_with_weights([TensorShard(f"model/{name}", shape, values, start)], folder, manifest)
        return values

    return RowWeights({name: tensor.shape for name, tensor in stored.items()}, read)


def _bytes_of(flat: torch.Tensor) -> memoryview:
    return flat.view(torch.uint8).numpy().data
