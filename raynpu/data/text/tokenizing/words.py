"""Speeds up tokenizing by caching each word's tokens. Most words repeat, and a lookup is several times as fast."""

import json
import re
from array import array
from itertools import chain
from typing import Any

import numpy as np
import tokenizers

# A space that does not follow white space, U+180E (white space in older Unicode) or SentencePiece's space marker.
_GAP = re.compile(r" (?<=[^\s\u180e▁] )")
# The expressions of Llama 3 and Qwen2. Like GPT-2's, they match nothing that spans the start of a gap.
_KNOWN_SPLITS = {
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
}
_MOST_BYTES = 64 << 20
_BYTES_A_WORD = 150
_BYTES_A_CHARACTER = 8


def can_encode_by_word(backend: tokenizers.Tokenizer) -> bool:
    """Returns whether encoding each word alone, with its leading space, is certain to give the whole text's tokens."""
    settings = json.loads(backend.to_str())
    match settings["pre_tokenizer"]:
        case {"type": "ByteLevel", "use_regex": True}:
            splits = True
        case {"pretokenizers": [{"pattern": {"Regex": split}, "behavior": "Isolated"}, {"type": "ByteLevel"}]}:
            splits = split in _KNOWN_SPLITS
        case {"type": "Metaspace", "replacement": "▁"}:
            splits = _merges_stay_in_words(settings["model"])
        case _:
            splits = False
    spans = any(t["rstrip"] or t["single_word"] or _GAP.search(t["content"]) for t in settings["added_tokens"])
    return splits and not spans and settings["normalizer"] in (None, {"type": "NFC"})


def _merges_stay_in_words(model: dict[str, Any]) -> bool:
    """Returns whether a SentencePiece-style BPE model never merges across a space."""
    is_plain = model["type"] == "BPE" and not any(
        model[option] for option in ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")
    )
    # Without an unknown token, a character that the vocabulary lacks vanishes, and its neighbours merge.
    keeps_all = is_plain and model["unk_token"] is not None and "▁" in model["vocab"]
    return keeps_all and not any("▁" in token.lstrip("▁") for token in model["vocab"])


class WordCache:
    """Encodes texts word by word, and caches each word's tokens. The cache is emptied when it is full."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._tokens: dict[str, bytes] = {}
        self._bytes = 0

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        if self._bytes > _MOST_BYTES:
            self._tokens = {}
            self._bytes = 0
        split = [_GAP.split(text) for text in texts]
        # A text's first word has no space before it.
        starts = self._packed([words.pop(0) for words in split])
        new = list(set(chain.from_iterable(split)).difference(self._tokens))
        self._tokens.update(zip(new, self._packed([f" {word}" for word in new]), strict=True))
        self._bytes += _BYTES_A_WORD * len(new) + _BYTES_A_CHARACTER * sum(map(len, new))
        look_up = self._tokens.__getitem__
        return [
            np.frombuffer(start + b"".join(map(look_up, words)), np.intc)
            for start, words in zip(starts, split, strict=True)
        ]

    def _packed(self, texts: list[str]) -> list[bytes]:
        encoded = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [array("i", encoding.ids).tobytes() for encoding in encoded]
