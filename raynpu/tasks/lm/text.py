"""Turns a text file into tokens, once for each node, in bounded memory."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock

from raynpu.errors import InputError
from raynpu.storage import Location
from raynpu.tasks.lm.tokenizer import Tokenizer

_BLOCK_CHARACTERS = 1 << 20
_CONTEXT_CHARACTERS = 256
_OTHER_FORMATS = (".jsonl", ".json", ".ndjson", ".parquet", ".gz", ".zst")


def text_tokens(path: str, tokenizer: Tokenizer, encoding: str) -> np.ndarray:
    """The file as one document. The cache is keyed by content, so a changed or moved file needs no care."""
    if path.lower().endswith(_OTHER_FORMATS):
        raise InputError(f"{path} is neither plain text nor a Megatron .bin/.idx pair, the formats that raynpu reads.")
    dtype = np.min_scalar_type(tokenizer.size - 1)
    cache = Path(os.environ.get("RAYNPU_CACHE") or "~/.cache/raynpu").expanduser()
    cached = cache / "tokens" / f"1-{_digest(path)}-{tokenizer.identity}-{encoding}.{dtype.name}"
    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{cached}.lock"):
            if not cached.exists():
                blocks = encode_stream(_read(path, encoding), tokenizer)
                Location.parse(cached).write(np.asarray(ids, dtype).data for ids in blocks)
    except OSError as error:
        raise InputError(
            f"Cannot cache tokens in {cache}: {error.strerror}. Set RAYNPU_CACHE to another folder."
        ) from None
    if not cached.stat().st_size:
        raise InputError(f"{path} is empty.")
    return np.memmap(cached, dtype, "r")


def encode_stream(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[list[int] | np.ndarray]:
    """The tokens that encoding all the text at once would give."""
    if tokenizer.is_bytes:
        yield from (np.frombuffer(block.encode(), np.uint8) for block in blocks)
        return
    # Some tokenizers treat a text's start specially, so each part is encoded after the end of the one before.
    context = pending = ""
    for block in blocks:
        pending += block
        if cut := _safe_cut(pending, tokenizer):
            yield _encode_after(context, pending[:cut], tokenizer)
            context, pending = pending[cut - _CONTEXT_CHARACTERS : cut], pending[cut:]
    yield _encode_after(context, pending, tokenizer)


def _encode_after(context: str, text: str, tokenizer: Tokenizer) -> list[int]:
    before, both = tokenizer.encode([context, context + text])
    return both[len(before) :]


def _safe_cut(text: str, tokenizer: Tokenizer) -> int | None:
    """A place near the end, just before white space, that no token spans."""
    start = max(len(text) - 64 * _CONTEXT_CHARACTERS, _CONTEXT_CHARACTERS)
    for match in re.compile(r"(?<=\S)\s").finditer(text, start, max(len(text) - _CONTEXT_CHARACTERS, 0)):
        cut = match.start()
        context = text[cut - _CONTEXT_CHARACTERS : cut]
        before, both = tokenizer.encode([context, context + text[cut : cut + _CONTEXT_CHARACTERS]])
        if both[: len(before)] == before:
            return cut
    return None


def _read(path: str, encoding: str) -> Iterator[str]:
    try:
        with open(path, encoding="utf-8-sig" if encoding == "utf-8" else encoding, newline="") as file:
            yield from iter(lambda: file.read(_BLOCK_CHARACTERS), "")
    except UnicodeError:
        raise InputError(f"{path} is not {encoding} text. Set data.encoding to its encoding.") from None


def _digest(path: str) -> str:
    digest = xxhash.xxh3_128()
    try:
        with open(path, "rb") as file:
            while block := file.read(1 << 24):
                digest.update(block)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return digest.hexdigest()
