"""From files of conversations to the cache. A stored value is twice the token's id, plus 1 for a target."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from raynpu.data.text.chat.formats import conversation_of
from raynpu.data.text.chat.template import ChatTemplate
from raynpu.data.text.encoding import Encoded
from raynpu.data.text.objects import read_objects
from raynpu.data.text.schema import DataConfig
from raynpu.data.text.tokenizer import Tokenizer


class ChatEncoder:
    dtype = np.dtype("<i4")

    def __init__(self, data: DataConfig, tokenizer: Tokenizer) -> None:
        self._data, self._tokenizer = data, tokenizer

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    @property
    def settings(self) -> list[Any]:
        reading = self._data.model_dump(include={"format", "encoding", "skip_bad_records"})
        return [reading, [self._tokenizer.identity, *self._template.identity]]

    def encode_files(self, files: list[str]) -> Iterator[Encoded]:
        for records in read_objects(files, self._data, self._tokenizer):
            encoded, skipped = records.parsed(self._data, lambda record: self._template.encode(conversation_of(record)))
            values = [2 * tokens + targets for tokens, targets in encoded]
            ends = np.cumsum([len(conversation) for conversation in values]).tolist()
            yield Encoded(np.concatenate([np.empty(0, int), *values]), ends, records.stored, skipped)


def decode(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, and which of them are targets."""
    return values.astype(np.int64) // 2, values % 2 == 1
