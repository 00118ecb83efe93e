"""Every kind of tokenizer as one of the tokenizers library, so that any of them can be exported."""

from __future__ import annotations

import json
import os
import re
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
import xxhash
from tokenizers import decoders, models, pre_tokenizers, trainers

from raynpu.errors import InputError
from raynpu.tasks.lm.words import WordMemory, encodes_words_apart

_END_OF_TEXT = ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>")


@dataclass(frozen=True)
class Tokenizer:
    name: str
    backend: Any
    end_of_text: int | None = None

    @property
    def is_bytes(self) -> bool:
        return self.name == "bytes"

    @cached_property
    def size(self) -> int:
        return int(max(self.backend.get_vocab().values())) + 1

    @cached_property
    def identity(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.backend.to_str().encode())

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        """The bytes of UTF-8 that each token spells. Special tokens spell none."""
        vocabulary, lengths = self.backend.get_vocab(), np.zeros(self.size, np.int64)
        ids = list(vocabulary.values())
        if "ByteLevel" in json.dumps(json.loads(self.backend.to_str())["decoder"]):
            lengths[ids] = list(map(len, vocabulary))
        else:
            # Decoders drop the space that starts a text, so each token is spelt after another.
            lead = self.encode(["a"])[0][-1:]
            spelt = self.backend.decode_batch([[*lead, id] for id in ids])
            lengths[ids] = np.array([len(text.encode()) for text in spelt]) - len(self.decode(lead).encode())
            lengths[[id for token, id in vocabulary.items() if re.fullmatch("<0x[0-9A-F]{2}>", token)]] = 1
        for id, added in self.backend.get_added_tokens_decoder().items():
            lengths[id] = 0 if added.special else len(added.content.encode())
        if self.end_of_text is not None:
            lengths[self.end_of_text] = 0
        return lengths

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_in_bulk(self, texts: list[str]) -> list[np.ndarray]:
        if self._word_memory:
            return self._word_memory.encode(texts)
        # The standard library's array reads a list faster than numpy's does.
        return [np.asarray(array("i", ids)) for ids in self.encode(texts)]

    @cached_property
    def _word_memory(self) -> WordMemory | None:
        return WordMemory(self.backend) if encodes_words_apart(self.backend) else None

    def decode(self, ids: list[int]) -> str:
        return str(self.backend.decode(ids))

    def save(self, folder: str) -> None:
        from transformers import PreTrainedTokenizerFast

        end = None if self.end_of_text is None else self.backend.id_to_token(self.end_of_text)
        PreTrainedTokenizerFast(tokenizer_object=self.backend, eos_token=end).save_pretrained(folder)


def load_tokenizer(name: str) -> Tokenizer:
    if name == "bytes":
        return Tokenizer(name, _byte_level(models.BPE(_byte_vocabulary(), [])))
    try:
        backend, end = _from_file(name) if os.path.isfile(name) else _from_hugging_face(name)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"data.tokenizer={name} is no tokenizer file, folder or name that opens: {reason}") from None
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        # It would give each node other tokens.
        backend.model.dropout = None
    known = (backend.token_to_id(token) for token in _END_OF_TEXT)
    return Tokenizer(name, backend, end if end is not None else next((id for id in known if id is not None), None))


def train_bpe(texts: Iterable[str], size: int, name: str) -> Tokenizer:
    """A byte-level BPE like GPT-2's, whose token 0 ends a text. A small corpus may give fewer than `size` tokens."""
    backend = _byte_level(models.BPE())
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), [_END_OF_TEXT[0]]
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return Tokenizer(name, backend, 0)


def _from_file(path: str) -> tuple[Any, None]:
    if not path.endswith("vocab.json"):
        return tokenizers.Tokenizer.from_file(path), None
    merges = path.removesuffix("vocab.json") + "merges.txt"
    if not os.path.isfile(merges):
        raise FileNotFoundError(f"{merges} must lie beside it")
    return _byte_level(models.BPE.from_file(path, merges)), None


def _from_hugging_face(name: str) -> tuple[Any, int | None]:
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    return loaded.backend_tokenizer, loaded.eos_token_id


def _byte_level(model: Any) -> Any:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _byte_vocabulary() -> dict[str, int]:
    """Each byte's id is its value. Printable bytes spell themselves, and the others take the letters from U+0100."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    return {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
