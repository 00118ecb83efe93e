"""Reads text, JSON Lines and Parquet as batches, in order and in bounded memory. Any process can parse a batch."""

from __future__ import annotations

import io
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import pyarrow

from raynpu.data.text.reading.files import format_of
from raynpu.data.text.reading.records import (
    TOO_LONG_LINE,
    UNDECODED,
    Records,
    Skipped,
    broken_stream,
    size_of,
    skip,
    wrong_encoding,
)
from raynpu.data.text.reading.salvage import TolerantDecompressor
from raynpu.data.text.schema import DataConfig
from raynpu.data.text.tokenizing.chunks import BLOCK_CHARACTERS, MOST_CHARACTERS, TextChunk, cut_text
from raynpu.data.text.tokenizing.tokenizer import Tokenizer
from raynpu.errors import InputError

BATCH_CHARACTERS = 1 << 20
_PARQUET_ROWS = 64


@dataclass(frozen=True)
class Passage:
    """A stretch of a plain text file, which is one document."""

    chunks: list[TextChunk]
    starts_document: bool
    ends_document: bool
    # Bytes of the file, as stored, that were read for it.
    stored: int
    skipped: Skipped = field(default_factory=Skipped)

    @property
    def characters(self) -> int:
        return sum(len(chunk.text) for chunk in self.chunks)


ReadBatch = Passage | Records


def read_batches(
    files: Iterable[str], data: DataConfig, tokenizer: Tokenizer, whole_rows: bool = False
) -> Generator[ReadBatch, None, None]:
    """With `whole_rows`, a row of Parquet has all its columns, and else those that matter to a document."""
    for path in files:
        kind, codec = format_of(path)
        with _named_in_errors(path, data.encoding), pyarrow.OSFile(os.fsencode(path)) as stored:
            if kind == "parquet":
                yield from _parquet_rows(path, stored, None if whole_rows else data)
                continue
            stream = TolerantDecompressor(path, stored, codec) if codec else stored
            encoding = "utf-8-sig" if data.encoding == "utf-8" else data.encoding
            buffered: Any = io.BufferedReader(stream, 1 << 16) if codec else stream
            with io.TextIOWrapper(buffered, encoding, "raynpu.mark") as file:
                source = _Source(path, file, stored, stream)
                yield from _passages(source, data, tokenizer) if kind == "text" else _lines(source)


@dataclass(frozen=True)
class _Source:
    path: str
    text: io.TextIOBase
    stored: Any
    # The bytes that `text` decodes.
    stream: Any

    @property
    def damage(self) -> str | None:
        return self.stream.damage if isinstance(self.stream, TolerantDecompressor) else None


@contextmanager
def _named_in_errors(path: str, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise InputError(f"{path} is not {encoding} text. Set data.encoding to its encoding.") from None
    except MemoryError:
        raise InputError(f"{path} has a line or a row that is too large for this machine's memory.") from None
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {str(error).strip().splitlines()[0]}") from None


def _passages(source: _Source, data: DataConfig, tokenizer: Tokenizer) -> Iterator[Passage]:
    line = 1

    def blocks() -> Iterator[str]:
        nonlocal line
        while block := source.text.read(BLOCK_CHARACTERS):
            good, mark, _ = block.partition(UNDECODED)
            line += good.count("\n")
            if mark and not source.damage:
                raise InputError(f"{source.path} {wrong_encoding(data)} The first such bytes are in line {line}.")
            yield good
            if mark:
                return

    chunks = cut_text(blocks(), tokenizer, source.path)
    position = 0
    is_first = True
    while group := list(islice(chunks, BATCH_CHARACTERS // BLOCK_CHARACTERS)):
        before = position
        position = source.stored.tell()
        yield Passage(group, is_first, False, position - before)
        is_first = False
    skipped = skip(broken_stream(source.path, line, source.damage), "line", data) if source.damage else Skipped()
    yield Passage([], False, not is_first, 0, skipped)


def _lines(source: _Source) -> Iterator[Records]:
    position = 0
    unread = 1
    cut = []
    for number, values in grouped(iter(lambda: _next_line(source.text), "")):
        if source.damage and not values[-1].endswith("\n"):
            cut = [values.pop()]
        before = position
        position = source.stored.tell()
        unread = number + len(values)
        yield Records(source.path, number, values, True, position - before)
    if source.damage:
        yield Records(source.path, unread, cut, True, 0, source.damage)


def _next_line(text: io.TextIOBase) -> str:
    """Reads a line in pieces, so that one that is over the limit is never put together."""
    pieces = []
    size = 0
    while piece := text.readline(BATCH_CHARACTERS):
        size += len(piece)
        pieces.append(piece)
        if size > MOST_CHARACTERS:
            pieces = [TOO_LONG_LINE]
        if piece.endswith("\n"):
            break
    return "".join(pieces)


def _parquet_rows(path: str, stored: Any, data: DataConfig | None) -> Iterator[Records]:
    """Reads the columns that matter to a document under `data`, or without it all."""
    from pyarrow import parquet

    file = parquet.ParquetFile(stored, buffer_size=BATCH_CHARACTERS, pre_buffer=False)
    names = file.schema_arrow.names if data is None else columns_to_read(path, file.schema_arrow, data)
    rows = (row for batch in file.iter_batches(_PARQUET_ROWS, columns=names) for row in batch.to_pylist())
    for number, values in grouped(rows):
        yield Records(path, number, values, False, stored.size() * len(values) // file.metadata.num_rows)


def columns_to_read(source: str, schema: pyarrow.Schema, data: DataConfig) -> list[str]:
    """Returns those columns of a table that matter to a document. Raises if the text's is missing."""
    if (text := data.text_field) not in schema.names:
        known = ", ".join(schema.names[:20])
        raise InputError(f"{source} has no column {text!r}. Set data.text_field to one of: {known}.")
    matters = data.field_rules.may_matter_to_document
    return [
        column.name
        for column in schema
        if column.name == text or matters(column.name, pyarrow.types.is_primitive(column.type))
    ]


def grouped(values: Iterable[Any]) -> Iterator[tuple[int, list[Any]]]:
    """Groups of about a batch's size, each with the number of its first value."""
    group: list[Any] = []
    first = 1
    size = 0
    for value in values:
        group.append(value)
        size += size_of(value)
        if size >= BATCH_CHARACTERS:
            yield first, group
            first = first + len(group)
            group = []
            size = 0
    if group:
        yield first, group
