"""LAMBADA: passages whose last word is to be predicted."""

import numpy as np

from raynpu.data.text.documents import Records, Skipped, files_of, read_batches
from raynpu.data.text.schema import DataConfig
from raynpu.data.text.tokenizer import Tokenizer
from raynpu.data.text.windows import Scored
from raynpu.errors import InputError


def read_passages(pattern: str, data: DataConfig, tokenizer: Tokenizer) -> tuple[list[Scored], Skipped]:
    """The samples and the skipped records. The last word is what follows the last space."""
    samples, skipped = [], Skipped()
    for batch in read_batches(files_of(pattern), data, tokenizer):
        if not isinstance(batch, Records):
            raise InputError(f"LAMBADA takes JSON Lines or Parquet, and {pattern} is plain text.")
        texts, bad = batch.texts(data)
        skipped += bad
        for text in texts:
            start, space, last = text.rstrip().rpartition(" ")
            context, word = tokenizer.encode([start, space + last])
            if not context or not word:
                raise InputError(f"{batch.path} holds a passage of fewer than two words: {text[:60]!r}.")
            if len(word) > data.seq_len:
                raise InputError(f"{batch.path} holds a last word of {len(word)} tokens. Raise data.seq_len.")
            window = np.array((tokenizer.prefix + context + word)[-data.seq_len - 1 :], np.int64)
            samples.append(Scored(window, len(window) - 1 - len(word)))
    return samples, skipped
