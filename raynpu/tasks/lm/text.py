"""Cuts a long text into pieces that can be encoded apart, and give the tokens of the whole."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from raynpu.errors import InputError
from raynpu.tasks.lm.tokenizer import Tokenizer

BLOCK_CHARACTERS = 1 << 16
# The limit for one document of JSON Lines or Parquet, and for a stretch of text that cannot be cut.
MOST_CHARACTERS = 1 << 28
_CONTEXT_CHARACTERS = 256
# Just before white space, or before the marks that end a clause in Chinese and Japanese.
_PLACES = re.compile(r"(?<=\S)[\s\u3002\uff0c]")


class Piece(NamedTuple):
    # Some tokenizers treat a text's start specially, so each piece is encoded after the end of the one before.
    context: str
    text: str


def cut_text(blocks: Iterable[str], tokenizer: Tokenizer, origin: str) -> Iterator[Piece]:
    context = pending = ""
    for block in blocks:
        pending += block
        if tokenizer.is_bytes:
            yield Piece("", pending)
            pending = ""
        elif cut := _safe_cut(pending, tokenizer):
            yield Piece(context, pending[:cut])
            context, pending = pending[cut - _CONTEXT_CHARACTERS : cut], pending[cut:]
        elif len(pending) > MOST_CHARACTERS:
            raise InputError(f"{origin} runs for more than {MOST_CHARACTERS:,} characters without white space.")
    if pending:
        yield Piece(context, pending)


def pieces_of(text: str, tokenizer: Tokenizer) -> list[Piece]:
    """The tokenizers library takes over a hundred bytes for each character of what it is given at once."""
    if len(text) <= 2 * BLOCK_CHARACTERS:
        return [Piece("", text)]
    blocks = (text[start : start + BLOCK_CHARACTERS] for start in range(0, len(text), BLOCK_CHARACTERS))
    return list(cut_text(blocks, tokenizer, "A document"))


def encode_pieces(pieces: list[Piece], tokenizer: Tokenizer) -> list[np.ndarray]:
    if tokenizer.is_bytes:
        return [np.frombuffer(piece.text.encode(), np.uint8) for piece in pieces]
    contexts = iter(tokenizer.encode([piece.context for piece in pieces if piece.context]))
    encoded = tokenizer.encode_in_bulk([piece.context + piece.text for piece in pieces])
    return [ids[len(next(contexts)) :] if piece.context else ids for piece, ids in zip(pieces, encoded, strict=True)]


def _safe_cut(text: str, tokenizer: Tokenizer) -> int | None:
    """A place near the end that no token spans."""
    start = max(len(text) - 64 * _CONTEXT_CHARACTERS, _CONTEXT_CHARACTERS)
    for match in _PLACES.finditer(text, start, max(len(text) - _CONTEXT_CHARACTERS, 0)):
        cut = match.start()
        context = text[cut - _CONTEXT_CHARACTERS : cut]
        before, both = tokenizer.encode([context, context + text[cut : cut + _CONTEXT_CHARACTERS]])
        if both[: len(before)] == before:
            return cut
    return None
