"""Reads LAMBADA, whose passages are scored on their last word."""

import numpy as np

from raynpu.data.text.reading.documents import read_batches
from raynpu.data.text.reading.files import files_of
from raynpu.data.text.reading.records import Records, Skipped, text_of
from raynpu.data.text.schema import DataConfig
from raynpu.data.text.tokenizing.tokenizer import Tokenizer
from raynpu.data.text.windows import Scored
from raynpu.errors import InputError


def read_passages(
    pattern: str, data: DataConfig, tokenizer: Tokenizer, most: int | None = None
) -> tuple[list[Scored], Skipped]:
    """Returns the first `most` samples, and the skipped records."""
    samples: list[Scored] = []
    skipped = Skipped()
    for batch in read_batches(files_of(pattern), data, tokenizer):
        if not isinstance(batch, Records):
            raise InputError(f"LAMBADA takes JSON Lines or Parquet, and {pattern} is plain text.")
        wanted = most and most - len(samples)
        read, bad = batch.parsed(data, lambda record: _passage(text_of(record, data), tokenizer, data.context), wanted)
        samples += read
        skipped += bad
        if len(samples) == most:
            break
    return samples, skipped


def _passage(text: str, tokenizer: Tokenizer, seq_len: int) -> Scored | None:
    """Returns a sample that scores what follows the text's last space, or None for an empty text."""
    if not text:
        return None
    start, space, last = text.rstrip().rpartition(" ")
    context, word = tokenizer.encode([start, space + last])
    if not context or not word:
        raise ValueError(f"holds a passage of fewer than two words: {text[:60]!r}.")
    if len(word) > seq_len:
        raise ValueError(f"holds a last word of {len(word)} tokens. Set data.seq_len to at least that.")
    window = np.array((tokenizer.prefix + context + word)[-seq_len - 1 :], np.int64)
    return Scored(window, len(window) - 1 - len(word))
