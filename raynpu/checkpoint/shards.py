"""Reads and writes shard files: safetensors files with one flat slice of each tensor, under the tensor's name.

The safetensors library needs local files, or whole copies in memory. This module reads byte ranges and writes straight
from the host copy of the state, on any filesystem and without holding the GIL.
"""

import json
import math
import resource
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
# A reader uses at most this share of the process's limit on open files.
_SHARE_OF_OPEN_FILES = 1 / 4


class ShardFolder(Protocol):
    """A checkpoint's folder, or a snapshot in the nodes' memory."""

    def open_entry(self, name: str) -> Any: ...


def shard_blocks(tensors: dict[str, torch.Tensor]) -> Iterator[memoryview]:
    """Yields the bytes of a shard file with these flat host tensors, block by block."""
    # The widest types go first, so that every tensor in the file is aligned.
    ordered = sorted((item for item in tensors.items() if item[1].numel()), key=lambda item: -item[1].itemsize)
    header = {}
    size = 0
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
    checksum = xxhash.xxh3_64()
    sizes = []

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
    """Overwrites each tensor shard with its stored values. Only the rows that the shards touch are read."""
    with closing(_Reader(folder, manifest)) as reader:
        for shard in shards:
            reader.fill(shard)


def _most_open_files(wanted: int) -> int:
    """Returns how many shard files may be open at once, after raising the process's limit as needed and allowed.

    The limit is often 1,024, and a checkpoint may have as many files.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = math.ceil(wanted / _SHARE_OF_OPEN_FILES)
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    soft = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return int(soft * _SHARE_OF_OPEN_FILES)


class _Reader:
    """Reads ranges of tensors. It keeps the shard files open, since each may hold a piece of every tensor."""

    def __init__(self, folder: ShardFolder, manifest: Manifest) -> None:
        self._folder = folder
        self._manifest = manifest
        self._opened: dict[str, Any] = {}
        self._most_open = _most_open_files(len(manifest.files))
        # For each shard file, where each tensor's bytes begin.
        self._offsets: dict[str, dict[str, int]] = {}

    def fill(self, shard: TensorShard) -> None:
        if shard.data.numel() == 0:
            return
        stored = self._manifest.tensors[shard.name]
        if stored.column_blocks == shard.column_blocks:
            shard.data.copy_(self.read(shard.name, shard.start, shard.data.numel()).view(shard.data.shape))
            return
        # It was saved under another degree of tensor parallelism, so whole rows are assembled first.
        height, width = stored.shape
        width //= stored.column_blocks
        starts = [(block * height + shard.rows.start) * width for block in range(stored.column_blocks)]
        blocks = [self.read(shard.name, start, len(shard.rows) * width).view(-1, width) for start in starts]
        shard.copy_rows(torch.cat(blocks, 1))

    def read(self, name: str, first: int, count: int) -> torch.Tensor:
        stored = self._manifest.tensors[name]
        values = torch.empty(count, dtype=DTYPES[stored.dtype])
        for run in stored.runs:
            for index, start, stop in run.within(first, first + count):
                low = max(start, first)
                high = min(stop, first + count)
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
            if len(self._opened) >= self._most_open:
                self._opened.popitem()[1].close()
            self._opened[file_name] = self._folder.open_entry(file_name)
        file = self._opened[file_name]
        if file_name not in self._offsets:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(length))
            self._offsets[file_name] = {name: 8 + length + entry["data_offsets"][0] for name, entry in header.items()}
        return file


def fill_with_weights(shards: list[TensorShard], folder: Location, manifest: Manifest) -> None:
    """Like `fill`, but loads the weights that are evaluated: the EMA's, if the run kept one."""
    fill([_as_evaluated(shard, manifest) for shard in shards], folder, manifest)


def _as_evaluated(shard: TensorShard, manifest: Manifest) -> TensorShard:
    ema_name = shard.name.replace("model/", "ema/", 1)
    return replace(shard, name=ema_name) if ema_name in manifest.tensors else shard


def read_weights(folder: Location, manifest: Manifest, verify: bool = True) -> RowWeights:
    """Returns the model's tensors by their `state_dict` names, the EMA's if there is one. Each is read on demand."""
    if verify:
        verify_shards(folder, manifest.files)
    stored = manifest.weights()
    # Its files close when the weights are dropped.
    reader = _Reader(folder, manifest)

    def read(name: str, rows: range | None) -> torch.Tensor:
        shape = stored[name].shape
        values = torch.empty(shape if rows is None else (len(rows), *shape[1:]), dtype=DTYPES[stored[name].dtype])
        start = 0 if rows is None else rows.start * math.prod(shape[1:])
        reader.fill(_as_evaluated(TensorShard(f"model/{name}", shape, values, start), manifest))
        return values

    return RowWeights({name: tensor.shape for name, tensor in stored.items()}, read)


def _bytes_of(flat: torch.Tensor) -> memoryview:
    return flat.view(torch.uint8).numpy().data
