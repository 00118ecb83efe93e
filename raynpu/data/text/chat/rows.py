"""Whole conversations, packed into rows of one context's length."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict

import numpy as np
import xxhash

from raynpu.data.text.chat.encoding import decode
from raynpu.data.text.packing import Packed
from raynpu.data.text.windows import IGNORED

_DIGEST_BLOCK = 1 << 22


class ChatRows:
    """Conversation i is `values[edges[i] : edges[i + 1]]`. Those that are longer than the context are left out."""

    def __init__(self, path: str, values: np.ndarray, edges: np.ndarray, seq_len: int) -> None:
        self.path, self.seq_len, self._values, self._edges = path, seq_len, values, edges
        # A conversation's last token is no input.
        inputs = np.diff(edges) - 1
        self.conversations, self.too_long = len(inputs), int((inputs > seq_len).sum())
        self.longest = int(inputs.max(initial=0))
        self._rows = best_fit_decreasing(inputs, seq_len)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Packed:
        inputs, targets = np.zeros(self.seq_len, np.int64), np.full(self.seq_len, IGNORED)
        starts = [0]
        for conversation in self._rows[index]:
            tokens, is_target = decode(self._values[self._edges[conversation] : self._edges[conversation + 1]])
            span = slice(starts[-1], starts[-1] + len(tokens) - 1)
            inputs[span], targets[span] = tokens[:-1], np.where(is_target, tokens, IGNORED)[1:]
            starts.append(span.stop)
        # The padding is a document of its own.
        return Packed(inputs, targets, np.array([start for start in starts if start < self.seq_len]))

    def digest(self) -> str:
        digest = xxhash.xxh3_64(np.diff(self._edges).astype("<i8").tobytes())
        for start in range(self._edges[0], self._edges[-1], _DIGEST_BLOCK):
            digest.update(self._values[start : min(start + _DIGEST_BLOCK, self._edges[-1])].tobytes())
        return digest.hexdigest()

    def fingerprint(self) -> str:
        return f"{self.conversations} conversations, {self.digest()}"


def best_fit_decreasing(sizes: np.ndarray, capacity: int) -> list[list[int]]:
    """The indices in each row. Checkpoints rely on the result, which must never change."""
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
            room, row = capacity, []
            rows.append(row)
        row.append(index)
        if not rows_by_room[room - size]:
            insort(rooms, room - size)
        rows_by_room[room - size].append(row)
    # In the file's order, so that `eval.max_samples` does not pick the longest conversations.
    return sorted(rows)
