"""Cuts a stream of tokens into samples for training and evaluation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xxhash

from raynpu.data.remote.array import Array, RemoteArray
from raynpu.data.remote.concurrency import map_concurrently
from raynpu.data.stamps import Stamps
from raynpu.data.text.packing import Packed
from raynpu.data.text.places import Places
from raynpu.errors import InputError

IGNORED = -100
_PROBES = 64
_FINGERPRINT_TOKENS = 1024
_CHECKED_TOKENS = 1 << 18
_CHECKED_REMOTE_TOKENS = 1 << 13
_MOST_TOKENS_TO_DIGEST = 1 << 28


class Scored(NamedTuple):
    """A sample for evaluation."""

    window: np.ndarray
    # The number of leading targets that only give context, and are not scored.
    unscored: int = 0
    corpus: int = 0
    # Where documents begin in the window, if they are kept apart.
    starts: np.ndarray | None = None


@dataclass(frozen=True)
class Stream:
    """The tokens of one split of one corpus."""

    path: str
    tokens: Array
    seq_len: int
    vocabulary: int
    # Detects a change to a memory-mapped token file, which would show in `tokens`.
    stamps: Stamps | None = field(default=None, kw_only=True)
    # With document masks, returns the indices within a range of `tokens` at which a document begins.
    document_starts: Callable[[int, int], np.ndarray] | None = field(default=None, kw_only=True)
    places: Places | None = field(default=None, kw_only=True)
    # The index of the split's first token in its corpus.
    first: int = field(default=0, kw_only=True)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.tokens, RemoteArray)

    def digest(self) -> str:
        """Returns a digest of every token if that takes about a second, and else the fingerprint."""
        if len(self.tokens) > _MOST_TOKENS_TO_DIGEST:
            return self.fingerprint()

        def read(start: int) -> np.ndarray:
            return np.asarray(self.tokens[start : start + _CHECKED_TOKENS])

        digest = xxhash.xxh3_64()
        for part in self._map(read, range(0, len(self.tokens), _CHECKED_TOKENS)):
            digest.update(part.astype("<i4").tobytes())
        return digest.hexdigest()

    def fingerprint(self) -> str:
        """Returns the number of tokens, with a digest of evenly spaced windows."""
        digest = xxhash.xxh3_64()
        for window in self._probes(_FINGERPRINT_TOKENS):
            digest.update(window.astype("<i8").tobytes())
        return f"{len(self.tokens)} tokens, {digest.hexdigest()}"

    def check_ids(self) -> None:
        """Raises for a token id beyond the vocabulary. Reads a small corpus whole, and a sample of a large one."""
        most = _CHECKED_REMOTE_TOKENS if self.is_remote else _CHECKED_TOKENS
        for _ in self._probes(min(len(self.tokens) // (_PROBES - 1) + 1, most)):
            pass

    def _probes(self, length: int) -> Iterator[np.ndarray]:
        last = max(len(self.tokens) - length, 0)
        return self._map(lambda probe: self._checked(probe * last // (_PROBES - 1), length), range(_PROBES))

    def _map(self, read: Callable[[int], np.ndarray], places: Iterable[int]) -> Iterator[np.ndarray]:
        return map_concurrently(read, places) if self.is_remote else map(read, places)

    def _checked(self, start: int, length: int) -> np.ndarray:
        """Returns a window of tokens, after checking that the file is unchanged and that the ids are valid."""
        # Reading a mapped file that has been cut would kill the process.
        if self.stamps:
            self.stamps.check(missing_ok=True)
        window = np.array(self.tokens[start : start + length], dtype=np.int64)
        if len(window) and not 0 <= window.min() <= window.max() < self.vocabulary:
            bad = window.min() if window.min() < 0 else window.max()
            raise InputError(
                f"{self.path} holds token id {bad}, beyond the vocabulary of {self.vocabulary}.\n"
                "Set data.tokenizer to the tokenizer that made the file, or set model.config.vocab_size."
            )
        return window

    def _starts_in(self, start: int) -> np.ndarray | None:
        """Returns where documents begin in the inputs of the window at `start`, or None without document masks."""
        if self.document_starts is None:
            return None
        return self.document_starts(start, min(start + self.seq_len, len(self.tokens))) - start


class Windows(Stream):
    """Training samples. With L = `seq_len`, sample i is tokens i*L to i*L + L, so it shares a token with the next."""

    def __len__(self) -> int:
        return max(len(self.tokens) - 1, 0) // self.seq_len

    def __getitem__(self, index: int) -> np.ndarray | Packed:
        window = self._checked(index * self.seq_len, self.seq_len + 1)
        starts = self._starts_in(index * self.seq_len)
        return window if starts is None else Packed(window[:-1], window[1:], starts)

    def origin_of(self, index: int) -> str:
        start = self.first + index * self.seq_len
        return (self.places or Places(self.path)).describe([(start, start + self.seq_len + 1)])


@dataclass(frozen=True)
class ScoredWindows(Stream):
    """Evaluation windows, `stride` apart, that score every token after the first once. The last one is padded."""

    stride: int

    def __len__(self) -> int:
        targets = len(self.tokens) - 1
        if targets <= 0:
            return 0
        beyond_first = max(targets - self.seq_len, 0)
        return 1 + (beyond_first + self.stride - 1) // self.stride

    def __getitem__(self, index: int) -> Scored:
        window = self._checked(index * self.stride, self.seq_len + 1)
        padded = np.pad(window, (0, self.seq_len + 1 - len(window)), constant_values=IGNORED)
        return Scored(padded, self.seq_len - self.stride if index else 0, starts=self._starts_in(index * self.stride))


class PackedWindows(Stream):
    """Evaluation windows in the form of rows of conversations, with which they share batches. The last is padded."""

    def __len__(self) -> int:
        return -(-max(len(self.tokens) - 1, 0) // self.seq_len)

    def __getitem__(self, index: int) -> Packed:
        window = self._checked(index * self.seq_len, self.seq_len + 1)
        padded = np.pad(window, (0, self.seq_len + 1 - len(window)), constant_values=IGNORED)
        starts = self._starts_in(index * self.seq_len)
        return Packed(padded[:-1].clip(min=0), padded[1:], np.array([0]) if starts is None else starts)
