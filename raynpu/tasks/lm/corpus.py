"""A stream of tokens, cut into parts and then into samples."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np
import xxhash

from raynpu.errors import InputError
from raynpu.tasks.lm import megatron
from raynpu.tasks.lm.schema import DataConfig
from raynpu.tasks.lm.text import encode_stream, text_tokens
from raynpu.tasks.lm.tokenizer import Tokenizer

IGNORED = -100
# Python's own documentation: real text that every node has.
PYTHON_DOCS = "builtin://python-docs"
MOST_HELD_OUT = 1_000_000
_PROBES, _FINGERPRINT_TOKENS, _CHECKED_TOKENS = 64, 1024, 1 << 18


@dataclass(frozen=True)
class Windows:
    """Sample i is tokens i*L to i*L + L, so it shares one token with the next."""

    path: str
    tokens: np.ndarray
    seq_len: int
    vocabulary: int
    # Evaluation also takes the last, short window, padded with IGNORED.
    with_tail: bool = False

    def __len__(self) -> int:
        targets = max(len(self.tokens) - 1, 0)
        return -(-targets // self.seq_len) if self.with_tail else targets // self.seq_len

    def __getitem__(self, index: int) -> np.ndarray:
        window = self._checked(index * self.seq_len, self.seq_len + 1)
        missing = self.seq_len + 1 - len(window)
        return np.pad(window, (0, missing), constant_values=IGNORED) if missing else window

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64()
        for window in self._probes(_FINGERPRINT_TOKENS):
            digest.update(window.astype("<i8").tobytes())
        return f"{len(self.tokens)} tokens, {digest.hexdigest()}"

    def check_ids(self) -> None:
        """Reads a small corpus whole, and a bounded sample of a large one."""
        for _ in self._probes(min(len(self.tokens) // (_PROBES - 1) + 1, _CHECKED_TOKENS)):
            pass

    def _probes(self, length: int) -> Iterator[np.ndarray]:
        last = max(len(self.tokens) - length, 0)
        return (self._checked(probe * last // (_PROBES - 1), length) for probe in range(_PROBES))

    def _checked(self, start: int, length: int) -> np.ndarray:
        window = np.asarray(self.tokens[start : start + length], dtype=np.int64)
        if len(window) and not 0 <= window.min() <= window.max() < self.vocabulary:
            bad = window.min() if window.min() < 0 else window.max()
            raise InputError(
                f"{self.path} holds token id {bad}, beyond the vocabulary of {self.vocabulary}.\n"
                "Set data.tokenizer to the tokenizer that made the file, or set model.config.vocab_size."
            )
        return window


def load_parts(data: DataConfig, tokenizer: Tokenizer, vocabulary: int) -> dict[str, Windows]:
    """Those of "train", "val" and "test" that the config asks for."""

    def load(path: str) -> Windows:
        if path == PYTHON_DOCS:
            from pydoc_data.topics import topics

            parts = encode_stream(dict.fromkeys(topics.values()), tokenizer)
            tokens = np.concatenate([np.asarray(ids, np.min_scalar_type(tokenizer.size - 1)) for ids in parts])
            return Windows(path, tokens, data.seq_len, vocabulary)
        if "://" in path:
            raise InputError("data.train and data.val must be files that every node can read, not addresses.")
        prefix = megatron.prefix_of(path)
        tokens = megatron.open_pair(prefix).tokens if prefix else text_tokens(path, tokenizer, data.encoding)
        return Windows(path, tokens, data.seq_len, vocabulary)

    parts = {"val": load(data.val)} if data.val else {}
    if data.train:
        whole = load(data.train)
        for name, (start, stop) in _cuts(data, len(whole.tokens)).items():
            parts[name] = replace(whole, tokens=whole.tokens[start:stop])
    return {name: replace(part, with_tail=name != "train") for name, part in parts.items()}


def _cuts(data: DataConfig, tokens: int) -> dict[str, tuple[int, int]]:
    if data.val:
        return {"train": (0, tokens)}
    if data.split is None:
        held_out = min(max(tokens // 100, 2), MOST_HELD_OUT, tokens)
        return {"train": (0, tokens - held_out), "val": (tokens - held_out, tokens)}
    weights = [Fraction(str(weight)) for weight in data.split_weights]
    edges = [int(tokens * reached / sum(weights)) for reached in accumulate([Fraction(0), *weights])]
    cuts = zip(("train", "val", "test"), pairwise(edges), weights, strict=True)
    return {name: cut for name, cut, weight in cuts if weight}
