"""From files of conversations to the cache. A stored value is twice the token's id, plus 1 for a target."""

from collections.abc import Iterator
from functools import cached_property, partial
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
            encoded, skipped = records.parsed(self._data, partial(self._encode, is_of_parquet=not records.are_json))
            values = [2 * tokens + targets for tokens, targets in encoded]
            ends = np.cumsum([len(conversation) for conversation in values]).tolist()
            yield Encoded(np.concatenate([np.empty(0, int), *values]), ends, records.stored, skipped)

    def _encode(self, record: dict[str, Any], is_of_parquet: bool) -> tuple[np.ndarray, np.ndarray]:
        return self._template.encode(conversation_of(_without_any_nulls(record) if is_of_parquet else record))


def _without_any_nulls(value: Any) -> Any:
    """Parquet gives each object, down to a tool call's arguments, every field that any of its kind has."""
    if isinstance(value, dict):
        return {name: _without_any_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_any_nulls, value)) if isinstance(value, list) else value


def decode(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, and which of them are targets."""
    return values.astype(np.int64) // 2, values % 2 == 1
