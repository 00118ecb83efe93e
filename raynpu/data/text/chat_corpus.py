"""A tokenized corpus of conversations, from which the rows of each split are packed."""

import numpy as np

from raynpu.data.text.cache import CachedTokens
from raynpu.data.text.chat.rows import ChatRows, Conversations
from raynpu.data.text.reading.files import files_of
from raynpu.data.text.schema import DataConfig
from raynpu.errors import InputError


class ChatCorpus:
    """The conversations of one file or glob."""

    def __init__(self, path: str, cached: CachedTokens) -> None:
        file = cached.file
        edges = np.append(np.asarray(file.offsets) // file.tokens.itemsize, len(file.tokens))
        self.path = path
        self.conversations = Conversations(np.asarray(file.tokens), edges, cached.places)
        self.unanswered: int = cached.findings["unanswered"]
        self._longest_place = cached.findings["longest"]

    def last_scorable(self, data: DataConfig) -> int | None:
        """Returns the index of the last conversation that has a sequence which fits the context, or None."""
        fitting = np.flatnonzero(self.conversations.sizes(data.context, data.too_long == "cut") <= data.context)
        return int(self.conversations.owners[fitting[-1]]) if len(fitting) else None

    def rows(self, span: tuple[int, int], seq_len: int, data: DataConfig, model_limit: int | None) -> ChatRows:
        """Packs that range of the conversations, and refuses one that is too long unless the user chose otherwise."""
        rows = ChatRows(
            self.path, self.conversations.between(*span), seq_len, data.too_long == "cut", data.pack is not False
        )
        if rows.too_long and (data.too_long == "refuse" or not len(rows)):
            raise InputError(self._too_long_message(rows, data, model_limit))
        return rows

    def _too_long_message(self, rows: ChatRows, data: DataConfig, model_limit: int | None) -> str:
        lengths = self.conversations.inputs
        count = len(np.unique(self.conversations.owners[lengths > rows.seq_len]))
        longest = int(lengths.max())
        index, place = self._longest_place
        problem = (
            f"{count:,} of the {len(self.conversations):,} conversations in {self.path} are longer than the context "
            f"of {rows.seq_len:,} tokens. The longest takes {longest:,}: {files_of(self.path)[index]}, {place}."
        )
        if model_limit and longest > model_limit:
            remedy = f"The model takes at most {model_limit:,}, so shorten them."
        else:
            key = "data.seq_len" if rows.seq_len == data.context else "the phase's seq_len"
            remedy = f"Set {key}={longest} to hold them all, unless the run has begun."
        if data.too_long != "refuse":
            return f"{problem}\nThat leaves a part of the data with no target. {remedy}"
        return f"{problem}\n{remedy} Or set data.too_long=cut to train on their starts, or drop to leave them out."
