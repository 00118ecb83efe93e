"""Encodes raw files for training, once for each node."""

import json
import os

import numpy as np
import xxhash
from filelock import FileLock

from raynpu.config.paths import cache_folder
from raynpu.errors import InputError
from raynpu.storage import Location
from raynpu.tasks.lm import megatron
from raynpu.tasks.lm.documents import files_of, format_of, read_chunks
from raynpu.tasks.lm.encoding import Encoder, write_corpus

_FORMAT_VERSION = 2


def cached_tokens(pattern: str, encoder: Encoder) -> tuple[np.ndarray, int]:
    """The tokens and the count of skipped records. The key is the content, so a changed or moved file needs no care."""
    files = files_of(pattern)
    folder = cache_folder()
    prefix = str(folder / "tokens" / _key(files, encoder))
    record = Location.parse(f"{prefix}.json")
    try:
        os.makedirs(folder / "tokens", exist_ok=True)
        with FileLock(f"{prefix}.lock"):
            if not (record.exists() and _is_whole(prefix)):
                chunks = read_chunks(files, encoder.data, encoder.tokenizer)
                totals = write_corpus(prefix, encoder.dtype, map(encoder, chunks), files)
                record.write_json({"skipped": totals.skipped})
    except OSError as error:
        raise InputError(
            f"Cannot cache tokens in {folder}: {error.strerror}. Set RAYNPU_CACHE to another folder."
        ) from None
    return megatron.open_pair(prefix).tokens, record.read_json()["skipped"]


def _is_whole(prefix: str) -> bool:
    try:
        megatron.open_pair(prefix)
    except InputError:
        return False
    return True


def _key(files: list[str], encoder: Encoder) -> str:
    settings = encoder.data.model_dump(include={"encoding", "text_field", "skip_bad_records", "separator"})
    contents = [(format_of(path), _digest(path)) for path in files]
    tokenizer = [encoder.tokenizer.identity, encoder.tokenizer.end_of_text]
    return xxhash.xxh3_128_hexdigest(json.dumps([_FORMAT_VERSION, settings, tokenizer, contents]).encode())


def _digest(path: str) -> str:
    digest = xxhash.xxh3_128()
    try:
        with open(path, "rb") as file:
            while block := file.read(1 << 24):
                digest.update(block)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return digest.hexdigest()
