"""Packs whole conversations into rows of the context length."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict

import numpy as np
import xxhash

from raynpu.data.text.chat.encoding import decode
from raynpu.data.text.packing import Packed
from raynpu.data.text.places import Places
from raynpu.data.text.windows import IGNORED

_DIGEST_BLOCK = 1 << 22


class Conversations:
    """Tokenized conversations. Each is one or more consecutive sequences `values[edges[i] : edges[i + 1]]`."""

    def __init__(self, values: np.ndarray, edges: np.ndarray, places: Places | None = None) -> None:
        self.places = places
        self.values = values
        self.edges = edges
        # A sequence's last token is no input.
        self.inputs = np.diff(edges) - 1
        begins_one = values[edges[:-1]] % 2 == 0
        self._firsts = np.append(np.flatnonzero(begins_one), len(begins_one))
        # The conversation of each sequence.
        self.owners = np.cumsum(begins_one) - 1

    def __len__(self) -> int:
        return len(self._firsts) - 1

    def between(self, first: int, end: int) -> Conversations:
        """Returns the conversations from `first` up to `end`."""
        return Conversations(self.values, self.edges[self._firsts[first] : self._firsts[end] + 1], self.places)

    def sizes(self, seq_len: int, cuts: bool) -> np.ndarray:
        """Returns the number of inputs that each sequence needs in a row.

        With `cuts`, a longer sequence is truncated to `seq_len` if a target remains. A size above `seq_len` means that
        the sequence is left out.
        """
        sizes = self.inputs.copy()
        for index in np.flatnonzero(sizes > seq_len) if cuts else ():
            start = self.edges[index]
            if decode(self.values[start : start + seq_len + 1])[1].any():
                sizes[index] = seq_len
        return sizes


class ChatRows:
    """Conversations packed into rows. A sequence longer than the context is left out, or with `cuts` truncated."""

    def __init__(
        self, path: str, conversations: Conversations, seq_len: int, cuts: bool = False, packs: bool = True
    ) -> None:
        """Without `packs`, each sequence has a row of its own."""
        self.path = path
        self.seq_len = seq_len
        self._places = conversations.places or Places(path)
        self._values = conversations.values
        self._edges = conversations.edges
        self._sizes = conversations.sizes(seq_len, cuts)
        if packs:
            self._rows = best_fit_decreasing(self._sizes, seq_len)
        else:
            self._rows = [[index] for index in np.flatnonzero(self._sizes <= seq_len).tolist()]
        self.conversations = len(conversations)
        # The numbers of conversations with a sequence that is left out, and with a sequence that is truncated.
        self.too_long = len(np.unique(conversations.owners[self._sizes > seq_len]))
        self.cut = len(np.unique(conversations.owners[self._sizes < conversations.inputs]))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Packed:
        inputs = np.zeros(self.seq_len, np.int64)
        targets = np.full(self.seq_len, IGNORED)
        starts = [0]
        for sequence in self._rows[index]:
            first = self._edges[sequence]
            size = int(self._sizes[sequence])
            tokens, is_target = decode(self._values[first : first + size + 1])
            span = slice(starts[-1], starts[-1] + size)
            inputs[span] = tokens[:-1]
            targets[span] = np.where(is_target, tokens[1:], IGNORED)
            starts.append(span.stop)
        # The padding is a document of its own.
        return Packed(inputs, targets, np.array([start for start in starts if start < self.seq_len]))

    def origin_of(self, index: int) -> str:
        spans = [(int(self._edges[sequence]), int(self._edges[sequence + 1])) for sequence in self._rows[index]]
        return self._places.describe(spans)

    def digest(self) -> str:
        digest = xxhash.xxh3_64(np.diff(self._edges).astype("<i8").tobytes())
        if self.cut:
            digest.update(b"cut")
        for start in range(self._edges[0], self._edges[-1], _DIGEST_BLOCK):
            digest.update(self._values[start : min(start + _DIGEST_BLOCK, self._edges[-1])].tobytes())
        return digest.hexdigest()

    def fingerprint(self) -> str:
        cut = f" ({self.cut} of them cut)" if self.cut else ""
        return f"{self.conversations} conversations{cut}, {self.digest()}"


def best_fit_decreasing(sizes: np.ndarray, capacity: int) -> list[list[int]]:
    """Packs items into rows, and returns each row's indices. Checkpoints rely on this order: never change it."""
    rows: list[list[int]] = []
    rows_by_room: dict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []
    for index in np.argsort(-sizes, kind="stable").tolist():
        size = int(sizes[index])
        if size > capacity:
            continue
        if (tightest := bisect_left(rooms, size)) < len(rooms):
            room = rooms[tightest]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rooms[tightest]
        else:
            room = capacity
            row = []
            rows.append(row)
        row.append(index)
        if not rows_by_room[room - size]:
            insort(rooms, room - size)
        rows_by_room[room - size].append(row)
    # In the file's order, so that `eval.max_samples` does not pick the longest conversations.
    return sorted(rows)
