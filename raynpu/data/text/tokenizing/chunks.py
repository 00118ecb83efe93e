"""Cuts a long text into chunks that can be encoded separately, and together give the whole text's tokens."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from raynpu.data.text.tokenizing.tokenizer import Tokenizer
from raynpu.errors import InputError

BLOCK_CHARACTERS = 1 << 16
# The limit for one document of JSON Lines or Parquet, and for a stretch of text that cannot be cut.
MOST_CHARACTERS = 1 << 28
_CONTEXT_CHARACTERS = 256
# Just before white space, or before the marks that end a clause in Chinese and Japanese.
_CUT_POINTS = re.compile(r"(?<=\S)[\s\u3002\uff0c]")


class TextChunk(NamedTuple):
    """A piece of a text, with the characters before it as `context`."""

    # Some tokenizers treat a text's start specially, so each chunk is encoded after the end of the one before.
    context: str
    text: str


def cut_text(blocks: Iterable[str], tokenizer: Tokenizer, origin: str) -> Iterator[TextChunk]:
    """Regroups blocks of text into chunks that end at token boundaries. `origin` names the text in errors."""
    context = pending = ""
    for block in blocks:
        pending += block
        if tokenizer.is_bytes:
            yield TextChunk("", pending)
            pending = ""
        elif cut := _safe_cut(pending, tokenizer):
            yield TextChunk(context, pending[:cut])
            context = pending[cut - _CONTEXT_CHARACTERS : cut]
            pending = pending[cut:]
        elif len(pending) > MOST_CHARACTERS:
            raise InputError(f"{origin} runs for more than {MOST_CHARACTERS:,} characters without white space.")
    if pending:
        yield TextChunk(context, pending)


def chunks_of(text: str, tokenizer: Tokenizer) -> list[TextChunk]:
    """Returns a text's chunks. The tokenizers library needs over 100 bytes for each character that it gets at once."""
    if len(text) <= 2 * BLOCK_CHARACTERS:
        return [TextChunk("", text)]
    blocks = (text[start : start + BLOCK_CHARACTERS] for start in range(0, len(text), BLOCK_CHARACTERS))
    return list(cut_text(blocks, tokenizer, "A document"))


def encode_chunks(chunks: list[TextChunk], tokenizer: Tokenizer) -> list[np.ndarray]:
    """Returns each chunk's tokens, without the tokens of its context."""
    if tokenizer.is_bytes:
        return [np.frombuffer(chunk.text.encode(), np.uint8) for chunk in chunks]
    contexts = iter(tokenizer.encode([chunk.context for chunk in chunks if chunk.context]))
    encoded = tokenizer.encode_in_bulk([chunk.context + chunk.text for chunk in chunks])
    return [ids[len(next(contexts)) :] if chunk.context else ids for chunk, ids in zip(chunks, encoded, strict=True)]


def _safe_cut(text: str, tokenizer: Tokenizer) -> int | None:
    """Returns an index near the end of the text that no token spans, or None if it finds none."""
    start = max(len(text) - 64 * _CONTEXT_CHARACTERS, _CONTEXT_CHARACTERS)
    for match in _CUT_POINTS.finditer(text, start, max(len(text) - _CONTEXT_CHARACTERS, 0)):
        cut = match.start()
        context = text[cut - _CONTEXT_CHARACTERS : cut]
        before, both = tokenizer.encode([context, context + text[cut : cut + _CONTEXT_CHARACTERS]])
        if both[: len(before)] == before:
            return cut
    return None


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the common prefix."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
