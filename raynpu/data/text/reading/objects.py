"""Reads files whose records are whole objects, such as conversations: JSON Lines, a JSON array, or Parquet."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from raynpu.data.text.reading.documents import read_batches
from raynpu.data.text.reading.files import format_of
from raynpu.data.text.reading.records import TOO_LONG_LINE, Records
from raynpu.data.text.schema import DataConfig
from raynpu.data.text.tokenizing.tokenizer import Tokenizer
from raynpu.errors import InputError

# An array is held whole.
_MOST_ARRAY_CHARACTERS = 1 << 31
_SPACE = re.compile(r"[\s\ufeff]*")


def read_objects(files: Iterable[str], data: DataConfig, tokenizer: Tokenizer) -> Iterator[Records]:
    for path in files:
        if format_of(path)[0] == "text":
            advice = " For plain text, set data.format=text." if data.format == "chat" else ""
            raise InputError(f"{path} is plain text by its name. It must be .jsonl, .json or .parquet.{advice}")
        batches = (
            batch for batch in read_batches([path], data, tokenizer, whole_rows=True) if isinstance(batch, Records)
        )
        if (first := next(batches, None)) is None:
            continue
        is_array = first.are_json and re.match(r"[\s\ufeff]*\[\s*[{\]]", "".join(first.values[:100]))
        yield from _items(path, chain([first], batches)) if is_array else chain([first], batches)


def _items(path: str, batches: Iterable[Records]) -> Iterator[Records]:
    text = _whole_text(path, batches)
    decoder = json.JSONDecoder()
    place = _after_space(text, text.index("[") + 1)
    item = 0
    line = 1
    counted = 0
    try:
        while not text.startswith("]", place):
            end = decoder.raw_decode(text, place)[1]
            item = item + 1
            line = line + text.count("\n", counted, place)
            counted = place
            yield Records(path, line, [text[place:end]], True, end - place, item=item)
            place = _after_space(text, end)
            if text.startswith(",", place):
                place = _after_space(text, place + 1)
            elif not text.startswith("]", place):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, place)
        if _after_space(text, place + 1) < len(text):
            raise json.JSONDecodeError("Extra data after the array", text, place + 1)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, is not valid JSON ({error.msg}: column {error.colno})."
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}, item {item + 1}, is not valid JSON (too large).") from None


def _whole_text(path: str, batches: Iterable[Records]) -> str:
    lines = []
    size = 0
    for batch in batches:
        lines += batch.values
        size += batch.characters
        if batch.damage:
            raise InputError(f"{path} cannot be read: the compressed stream is cut or damaged ({batch.damage}).")
        if size > _MOST_ARRAY_CHARACTERS or TOO_LONG_LINE in batch.values:
            raise InputError(f"{path} is too large for one JSON array. Save it as JSON Lines, with one object a line.")
    return "".join(lines)


def _after_space(text: str, place: int) -> int:
    match = _SPACE.match(text, place)
    assert match is not None
    return match.end()
