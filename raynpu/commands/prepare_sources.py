"""The inputs of `prepare`, files or a Ray Dataset, and how the encoding of each is spread over workers."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import pyarrow

from raynpu.config.environment import scoped_environment
from raynpu.config.schema import ClusterConfig
from raynpu.data.text.encoding import Encoded, Encoder
from raynpu.data.text.reading.documents import BATCH_CHARACTERS, ReadBatch, columns_to_read, grouped, read_batches
from raynpu.data.text.reading.files import files_of
from raynpu.data.text.reading.records import Records, characters_in
from raynpu.data.text.schema import DataConfig
from raynpu.data.text.tokenizing.tokenizer import load_tokenizer
from raynpu.errors import InputError

_DATASET = "The Dataset"
_ROWS_AT_ONCE = 64


class FileSource:
    """Input files, which this node reads in order."""

    def __init__(self, files: list[str]) -> None:
        self.names = files
        self.size = sum(map(os.path.getsize, files))

    def batches_by_name(self, cluster: ClusterConfig, data: DataConfig) -> list[Generator[ReadBatch, None, None]]:
        """Returns a reader for each file, which runs in this process."""
        return [read_batches([file], data, load_tokenizer("bytes")) for file in self.names]

    def encoded(self, cluster: ClusterConfig, encoder: Encoder) -> Generator[Encoded, None, None]:
        if cluster.launcher == "local":
            yield from encoder.encode_files(self.names)
            return
        from raynpu.launch.ray.prepare import map_in_order

        # Compressed files hold more batches than their size suggests.
        most_useful = 1 + 8 * self.size // BATCH_CHARACTERS
        with map_in_order(cluster, partial(self._bundles, encoder), partial(_encode, encoder), most_useful) as bundles:
            yield from chain.from_iterable(bundles)

    def _bundles(self, encoder: Encoder) -> Iterator[list[ReadBatch]]:
        """Groups batches, since an encoder is idle during each transfer through Ray. A small corpus is still spread."""
        bundle_size = min(max(self.size // 64, BATCH_CHARACTERS // 2), 3 * BATCH_CHARACTERS)
        bundle: list[ReadBatch] = []
        size = 0
        for batch in read_batches(self.names, encoder.data, encoder.tokenizer):
            bundle.append(batch)
            size += batch.characters
            if size >= bundle_size:
                yield bundle
                bundle = []
                size = 0
        yield bundle


class DatasetSource:
    """A Ray Dataset, whose rows count as those of one Parquet file. Each block is encoded by a task of its own."""

    def __init__(self, dataset: Any) -> None:
        self.names = [_DATASET]
        self.size = None
        self._dataset = dataset

    def batches_by_name(self, cluster: ClusterConfig, data: DataConfig) -> list[Generator[ReadBatch, None, None]]:
        """Returns one reader, which brings the rows to this process."""
        return [self._batches(cluster, data)]

    def _batches(self, cluster: ClusterConfig, data: DataConfig) -> Generator[ReadBatch, None, None]:
        from raynpu.launch.ray.prepare import map_blocks_in_order

        with map_blocks_in_order(cluster, self._dataset, partial(_records_of, data)) as batches:
            # Regroup the rows, so that the BPE's training sample ends at the same row whatever the blocks are.
            for number, rows in grouped(row for batch in batches for row in batch.values):
                yield _as_records(number, rows)

    def encoded(self, cluster: ClusterConfig, encoder: Encoder) -> Generator[Encoded, None, None]:
        if cluster.launcher == "local":
            yield from map(encoder, self._batches(cluster, encoder.data))
            return
        from raynpu.launch.ray.prepare import map_blocks_in_order

        number = 1
        with map_blocks_in_order(cluster, self._dataset, partial(_encode_block, encoder)) as results:
            for count, part, with_bad_rows in results:
                if with_bad_rows:
                    # A task does not know how many rows come before its block, so bad rows are named here.
                    records = replace(with_bad_rows, first_number=number)
                    part = replace(part, skipped=records.texts(encoder.data)[1]) if part else encoder(records)
                assert part is not None
                number += count
                yield part


Source = FileSource | DatasetSource


def source_of(inputs: object) -> Source:
    # Importing Ray Data takes seconds, and a caller who has a Dataset has already imported it.
    if (ray_data := sys.modules.get("ray.data")) and isinstance(inputs, ray_data.Dataset):
        return DatasetSource(inputs)
    files = []
    for name in inputs if isinstance(inputs, list | tuple) else [inputs]:
        if not isinstance(name, str | os.PathLike):
            raise InputError(
                f"prepare takes a file or a glob, a list of those, or one ray.data.Dataset, not {type(name).__name__}."
            )
        path = os.fspath(name)
        files += files_of(path if "://" in path else os.path.abspath(os.path.expanduser(path)))
    if not files:
        raise InputError("Name the files to encode, such as 'shards/*.jsonl.gz'.")
    return FileSource(files)


def _encode(encoder: Encoder, bundle: list[ReadBatch]) -> list[Encoded]:
    return list(map(encoder, bundle))


def _as_records(first_number: int, rows: list[object]) -> Records:
    return Records(_DATASET, first_number, rows, are_json=False, stored=characters_in(rows))


def _records_of(data: DataConfig, block: pyarrow.Table) -> Iterator[Records]:
    """Yields a block's rows in batches, numbered from the block's start."""
    # An empty block may have no columns.
    if block.num_rows:
        batches = block.select(columns_to_read(_DATASET, block.schema, data)).to_batches(_ROWS_AT_ONCE)
        for number, rows in grouped(row for batch in batches for row in batch.to_pylist()):
            yield _as_records(number, rows)


def _encode_block(encoder: Encoder, block: pyarrow.Table) -> Iterator[tuple[int, Encoded | None, Records | None]]:
    """Yields each batch's number of rows, its tokens unless it is refused, and the batch itself if a row is bad."""
    for records in _records_of(encoder.data, block):
        try:
            # The task has one core, in a process that goes on to run the user's tasks.
            with scoped_environment({"TOKENIZERS_PARALLELISM": "false"}):
                part = encoder(records)
        except InputError:
            yield len(records.values), None, records
            return
        yield len(records.values), part, records if part.skipped.count else None
