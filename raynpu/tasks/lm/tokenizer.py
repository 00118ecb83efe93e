"""Every kind of tokenizer as one of the tokenizers library, so that any of them can be exported."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tokenizers
import xxhash
from tokenizers import decoders, models, pre_tokenizers

from raynpu.errors import InputError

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

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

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
    known = (backend.token_to_id(token) for token in _END_OF_TEXT)
    return Tokenizer(name, backend, end if end is not None else next((id for id in known if id is not None), None))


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
