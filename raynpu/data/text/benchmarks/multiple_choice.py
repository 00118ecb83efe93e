"""Reads multiple-choice questions. The model's answer is the choice that it finds likeliest."""

import re
from typing import Any, NamedTuple

import numpy as np

from raynpu.data.text.reading.documents import read_objects
from raynpu.data.text.reading.files import files_of
from raynpu.data.text.reading.records import Skipped
from raynpu.data.text.schema import DataConfig
from raynpu.data.text.tokenizing.chunks import shared_length
from raynpu.data.text.tokenizing.tokenizer import Tokenizer
from raynpu.data.text.windows import Scored

_MOST_CHOICES = 256


class Question(NamedTuple):
    """One sample for each choice, each choice's length in characters, and the index of the right choice."""

    choices: list[Scored]
    characters: list[int]
    answer: int


def read_questions(
    pattern: str, data: DataConfig, tokenizer: Tokenizer, most: int | None = None
) -> tuple[list[Question], Skipped]:
    """Returns the first `most` questions, and the skipped records."""
    questions: list[Question] = []
    skipped = Skipped()
    for records in read_objects(files_of(pattern), data, tokenizer):
        wanted = most and most - len(questions)
        read, bad = records.parsed(data, lambda record: _question(record, tokenizer, data.context), wanted)
        questions += read
        skipped += bad
        if len(questions) == most:
            break
    return questions, skipped


def _question(record: dict[str, Any], tokenizer: Tokenizer, seq_len: int) -> Question:
    context, choices, answer = (record.get(name) for name in ("context", "choices", "answer"))
    if not isinstance(context, str):
        raise ValueError("has no text in 'context'. A question holds 'context', 'choices' and 'answer'.")
    if not isinstance(choices, list) or not 2 <= len(choices) <= _MOST_CHOICES:
        raise ValueError(f"must have a list of 2 to {_MOST_CHOICES} texts in 'choices'.")
    if not all(isinstance(choice, str) and choice.removeprefix(" ") for choice in choices):
        raise ValueError("has a choice that is empty, or is no text.")
    if type(answer) is not int or not 0 <= answer < len(choices):
        raise ValueError(f"has {answer!r} in 'answer', which must be an index from 0 to {len(choices) - 1}.")
    try:
        "".join([context, *choices]).encode()
    except UnicodeEncodeError:
        raise ValueError("holds half of a surrogate pair, which is no character.") from None
    if any(re.fullmatch(r"[\w:.?]\w", context[-1:] + choice[0], re.ASCII) for choice in choices):
        raise ValueError(
            "has no space between its context and a choice, and raynpu adds none. Start each choice with its space, "
            "and with the whole of a word that it completes."
        )
    alone, *wholes = tokenizer.encode([context, *(context + choice for choice in choices)])
    scored = [_scored(alone, whole, tokenizer, seq_len) for whole in wholes]
    return Question(scored, [len(choice.removeprefix(" ")) for choice in choices], answer)


def _scored(context: list[int], whole: list[int], tokenizer: Tokenizer, seq_len: int) -> Scored:
    """Returns the sample that scores one choice. A token that spans the context and the choice is the choice's."""
    added = len(whole) - shared_length(context, whole)
    if not 0 < added <= seq_len:
        remedy = f" Set data.seq_len to at least {added}." if added else ""
        raise ValueError(f"has a choice of {added} tokens, which must be from 1 to data.seq_len={seq_len}.{remedy}")
    # The first token needs something before it.
    opening = tokenizer.prefix or ([tokenizer.end_of_text or 0] if added == len(whole) else [])
    window = np.array((opening + whole)[-seq_len - 1 :], np.int64)
    return Scored(window, len(window) - 1 - added)
