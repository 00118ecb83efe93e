"""Batches of lines or rows, their parsing, and what happens to a bad one."""

from __future__ import annotations

import codecs
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from raynpu.data.text.fields import UnusedField
from raynpu.data.text.schema import DataConfig
from raynpu.data.text.tokenizing.chunks import MOST_CHARACTERS
from raynpu.errors import InputError

_MOST_NOTES = 10
Parsed = TypeVar("Parsed")
# Stands for bytes that do not decode. No decoder gives half of a surrogate pair by itself.
UNDECODED = "\udfff"
# Stands for a line that is over the limit, and is never held.
TOO_LONG_LINE = "\udffe\n"
codecs.register_error("raynpu.mark", lambda error: (UNDECODED, error.end))


@dataclass(frozen=True)
class Skipped:
    count: int = 0
    # Where and why, for a few.
    notes: tuple[str, ...] = ()

    def __add__(self, other: Skipped) -> Skipped:
        # A stream that ends early loses more than a line does.
        notes = sorted([*self.notes, *other.notes], key=lambda note: "compressed stream" not in note)
        return Skipped(self.count + other.count, tuple(notes[:_MOST_NOTES]))

    def __str__(self) -> str:
        return "\n  ".join([f"{self.count:,}.", *self.notes])


def skip(problem: str, unit: str, data: DataConfig) -> Skipped:
    """Counts a bad record if the user allows skipping, and else raises."""
    if not data.skip_bad_records:
        raise InputError(f"{problem}\nSet data.skip_bad_records=true to skip such {unit}s.") from None
    return Skipped(1, (problem,))


def broken_stream(path: str, line: int, damage: str) -> str:
    return (
        f"{path}, line {line}, cannot be read, and neither can any after it: the compressed stream is cut or damaged "
        f"there or earlier ({damage})."
    )


@dataclass(frozen=True)
class Records:
    """Lines of JSON, or rows of Parquet. Each holds one document."""

    path: str
    first_number: int
    values: list[Any]
    are_json: bool
    stored: int
    # Why a compressed stream ends with these lines, the last of which may be cut.
    damage: str | None = None
    # Where the one value is an item of a JSON array, its number. A whole array may stand on one line.
    item: int | None = None

    @property
    def characters(self) -> int:
        return sum(map(size_of, self.values))

    def texts(self, data: DataConfig) -> tuple[list[str], Skipped]:
        """Returns the documents that are not empty, and the bad records that were skipped."""
        return self.parsed(data, lambda record: text_of(record, data))

    def parsed(
        self, data: DataConfig, parse: Callable[[Any], Parsed | None], most: int | None = None
    ) -> tuple[list[Parsed], Skipped]:
        """`parse` takes a line's object or a row, and raises ValueError to say what is wrong with it.

        What follows the first `most` results is not looked at.
        """
        results, skipped = self.parsed_by_place(data, parse, most)
        return list(results.values()), skipped

    def parsed_by_place(
        self, data: DataConfig, parse: Callable[[Any], Parsed | None], most: int | None = None
    ) -> tuple[dict[str, Parsed], Skipped]:
        """As `parsed`, with each result under its place in the file, such as `line 3`."""
        results: dict[str, Parsed] = {}
        skipped = Skipped()
        unit = "line" if self.are_json else "row"
        item = "" if self.item is None else f", item {self.item}"
        unread = self.first_number + len(self.values)
        for number, value in enumerate(self.values, self.first_number):
            place = f"{unit} {number}{item}"
            try:
                record = _object_of_line(value, data) if self.are_json else value
                result = None if record is None else parse(record)
            except UnusedField as error:
                raise InputError(f"{self.path}, {place}, {error}") from None
            except MemoryError:
                raise InputError(f"{self.path}, {place}, is too large for this machine's memory.") from None
            except (ValueError, RecursionError) as error:
                if self.damage and not value.endswith("\n"):
                    unread = number
                else:
                    problem = error if isinstance(error, ValueError) else "is nested too deeply."
                    skipped += skip(f"{self.path}, {place}, {problem}", unit, data)
                continue
            if result:
                results[place] = result
            if len(results) == most:
                return results, skipped
        if self.damage:
            skipped += skip(broken_stream(self.path, unread, self.damage), unit, data)
        return results, skipped


def wrong_encoding(data: DataConfig) -> str:
    return f"is not {data.encoding} text. Set data.encoding to its encoding, unless the file is damaged."


def size_of(value: Any) -> int:
    """Returns a record's share of a batch. Short records cost more than their characters."""
    return 64 + (len(value) if isinstance(value, str) else characters_in(value))


def characters_in(value: Any) -> int:
    """Returns the length of all the texts in a value, at any depth."""
    pending = [value]
    size = 0
    while pending:
        each = pending.pop()
        if isinstance(each, str | bytes):
            size += len(each)
        elif isinstance(each, list | dict):
            pending += each.values() if isinstance(each, dict) else each
    return size


def _object_of_line(line: str, data: DataConfig) -> dict[str, Any] | None:
    """None for a blank line."""
    if line == TOO_LONG_LINE:
        raise ValueError(_too_long())
    if UNDECODED in line:
        raise ValueError(wrong_encoding(data))
    # Files that were joined keep their byte-order marks.
    line = line.lstrip("\ufeff")
    if not line.strip():
        return None
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else "too large"
        raise ValueError(f"is not valid JSON ({reason}). Each line must hold one whole object.") from None
    if not isinstance(record, dict):
        raise ValueError("is not a JSON object. Each line must hold one whole object.")
    return record


def text_of(record: dict[str, Any], data: DataConfig) -> str:
    """Returns a record's document, or raises ValueError with the rest of a sentence that begins with its place."""
    field = data.text_field
    if field not in record:
        known = ", ".join(map(repr, record))[:200]
        if record.keys() & {"messages", "conversations", "instruction"}:
            known += ". For conversations, set data.format=chat"
        raise ValueError(f"has no field {field!r}. Set data.text_field to the one with the text; it has: {known}.")
    text = _checked(record[field], field)
    if len(record) > 1:
        data.field_rules.check_document(record, field)
    return text


def _checked(text: Any, field: str) -> str:
    if not isinstance(text, str):
        found = "null" if text is None else type(text).__name__
        raise ValueError(f"has {found} in {field!r}, not text. data.text_field chooses the field.")
    if len(text) > MOST_CHARACTERS:
        raise ValueError(_too_long())
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("holds half of a surrogate pair, which is no character.") from None
    return text


def _too_long() -> str:
    return f"is longer than {MOST_CHARACTERS:,} characters, the limit for one document."
