"""The train, val and test parts that the config describes. A file is opened only when a part needs it."""

from __future__ import annotations

import glob
import logging
import os
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from raynpu.config.schema import EvalConfig
from raynpu.data.stamps import Stamps
from raynpu.data.text import lambada, megatron
from raynpu.data.text.cache import cached_tokens
from raynpu.data.text.chunks import chunks_of
from raynpu.data.text.documents import Passage, Skipped
from raynpu.data.text.encoding import Encoder
from raynpu.data.text.mixture import Interleaved, Mixture
from raynpu.data.text.schema import Corpus, DataConfig, names_of
from raynpu.data.text.tokenizer import Tokenizer
from raynpu.data.text.windows import Scored, ScoredWindows, Stream, Windows
from raynpu.errors import InputError

# Python's own documentation: real text that every node has.
PYTHON_DOCS = "builtin://python-docs"
MOST_HELD_OUT = 1_000_000

Part = Windows | Mixture | ScoredWindows | Interleaved | list[Scored]


class Splits:
    def __init__(self, data: DataConfig, evaluation: EvalConfig, tokenizer: Tokenizer, vocabulary: int) -> None:
        _check_evaluation(evaluation, data)
        self._data, self._evaluation, self._tokenizer, self._vocabulary = data, evaluation, tokenizer, vocabulary
        self._parts: dict[str, Part | None] = {}
        self._files: dict[str, megatron.TokenFile] = {}
        self._skipped: dict[str, Skipped] = {}
        self._stamps: dict[str, Stamps] = {}
        # The cache's key for each raw corpus.
        self.keys: dict[str, str] = {}

    def get(self, split: str) -> Part | None:
        if split not in self._parts:
            self._parts[split] = self._open(split)
        return self._parts[split]

    def streams(self, split: str) -> list[Stream]:
        part = self.get(split)
        return [part] if isinstance(part, Stream) else list(getattr(part, "parts", []))

    def names(self, split: str) -> list[str]:
        """Of the corpora, where the config lists them."""
        listed = self._setting(split)
        return names_of(listed) if isinstance(listed, list) else []

    def token_files(self, splits: list[str]) -> list[str]:
        """Those that are read where they lie. Raw files are read from the cache."""
        prefixes = [megatron.prefix_of(s.path) for split in splits for s in self.streams(split) if s.stamps]
        return [f"{prefix}{end}" for prefix in prefixes for end in (".bin", ".idx")]

    def check(self, splits: list[str]) -> None:
        seq_len = self._data.seq_len
        for split in splits:
            for stream in self.streams(split):
                stream.check_ids()
                count = len(stream.tokens)
                if split == "train" and count <= seq_len:
                    raise InputError(
                        f"{stream.path} has {count:,} tokens to train on, fewer than one sample of "
                        f"data.seq_len + 1 = {seq_len + 1:,}. Use more text or a smaller data.seq_len."
                    )
                if count < 2:
                    raise InputError(f"The {split} part of {stream.path} has {count} tokens; evaluation needs 2.")
        for path, skipped in self._skipped.items():
            if skipped.count:
                logging.getLogger("raynpu").warning("Bad records skipped in %s: %s", path, skipped)

    def _setting(self, split: str) -> str | list[Corpus] | None:
        return self._data.val if split == "val" and self._data.val else self._data.train

    def _open(self, split: str) -> Part | None:
        data, setting = self._data, self._setting(split)
        is_whole = split == "val" and bool(data.val)
        if setting is None or not (is_whole or split in _cuts(data, 0)):
            return None
        if is_whole and self._evaluation.benchmark:
            passages, self._skipped[str(setting)] = lambada.read_passages(str(setting), data, self._tokenizer)
            return passages
        corpora = [Corpus.model_construct(path=setting)] if isinstance(setting, str) else setting
        streams = [self._stream(corpus.path, None if is_whole else split) for corpus in corpora]
        if split == "train":
            windows = [Windows(**stream) for stream in streams]
            return Mixture(windows, [corpus.weight for corpus in corpora]) if len(windows) > 1 else windows[0]
        stride = self._evaluation.stride or data.seq_len
        scored = [ScoredWindows(**stream, stride=stride) for stream in streams]
        return Interleaved(scored) if len(scored) > 1 else scored[0]

    def _stream(self, path: str, split: str | None) -> dict[str, Any]:
        """The fields of a `Stream` over that part of a corpus, or over all of it."""
        if path not in self._files:
            self._files[path] = self._load(path)
        file = self._files[path]
        first, end = _cuts(self._data, len(file.tokens))[split] if split else (0, len(file.tokens))

        def document_starts(start: int, stop: int) -> np.ndarray:
            return file.document_starts(first + start, first + stop) - first

        return {
            "path": path,
            "tokens": file.tokens[first:end],
            "seq_len": self._data.seq_len,
            "vocabulary": self._vocabulary,
            "stamps": self._stamps.get(path),
            "document_starts": document_starts if self._data.document_mask else None,
        }

    def _load(self, path: str) -> megatron.TokenFile:
        encoder = Encoder(self._data, self._tokenizer)
        if path == PYTHON_DOCS:
            from pydoc_data.topics import topics

            chunks = chunks_of("".join(dict.fromkeys(topics.values())), self._tokenizer)
            tokens = encoder(Passage(chunks, True, True, 0)).tokens
            return megatron.TokenFile(tokens, 1, 1, np.array([0]), np.array([0, 1]))
        if prefix := megatron.prefix_of(path):
            if not os.path.exists(prefix + ".idx") and glob.glob(prefix + ".idx"):
                raise InputError(f"{path} is a glob of token files. List them instead: data.train=[first, second].")
            self._stamps[path] = Stamps([f"{prefix}.bin"])
            return megatron.open_pair(prefix)
        file, self._skipped[path], self.keys[path] = cached_tokens(path, encoder, self.keys.get(path))
        return file


def _check_evaluation(evaluation: EvalConfig, data: DataConfig) -> None:
    for name in ("scales", "flip", "window"):
        if getattr(evaluation, name) != EvalConfig.model_fields[name].default:
            raise InputError(f"eval.{name} applies to task=segmentation only.")
    if (evaluation.stride or 0) > data.seq_len:
        raise InputError(
            f"eval.stride={evaluation.stride} is above data.seq_len={data.seq_len}, and would skip tokens."
        )
    if evaluation.benchmark and (not isinstance(data.val, str) or evaluation.split != "val" or evaluation.stride):
        raise InputError(
            "eval.benchmark=lambada scores one file or glob in data.val, with no eval.stride or eval.split."
        )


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
