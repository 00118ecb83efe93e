"""Writes and checks `PREFIX.record.json`, in which `prepare` records the tokenizer that made a token file."""

from __future__ import annotations

import numpy as np
import xxhash
from pydantic import BaseModel, ValidationError

from raynpu.data.remote.array import Array
from raynpu.data.text.token_files.megatron import TokenFile, prefix_of
from raynpu.data.text.token_files.s3 import S3TokenFiles
from raynpu.data.text.tokenizing.fingerprint import Fingerprint
from raynpu.data.text.tokenizing.tokenizer import Tokenizer
from raynpu.errors import InputError
from raynpu.redaction import redact
from raynpu.storage import is_s3

SUFFIX = ".record.json"
_MOST_BYTES = 1 << 24
_FIRST_TOKENS = 1 << 16


class _Record(BaseModel):
    tokenizer: str
    fingerprint: Fingerprint
    # A digest of the tokens. Another program may overwrite the pair and leave a stale record, which is then ignored.
    tokens: str


def record_of(tokens: np.ndarray, tokenizer: Tokenizer) -> bytes:
    """Returns the content of the record file for these tokens."""
    fingerprint = Fingerprint.of(tokenizer.backend)
    record = _Record(tokenizer=redact(tokenizer.name), fingerprint=fingerprint, tokens=_digest(tokens))
    return record.model_dump_json().encode()


def check_record(path: str, file: TokenFile, tokenizer: Tokenizer, s3: S3TokenFiles) -> None:
    """Refuses a tokenizer that is neither the one that made the token file nor an extension of it.

    The token files of other programs have no record, and pass.
    """
    stored = s3.read_sidecar(path, SUFFIX, _MOST_BYTES) if is_s3(path) else _read(f"{prefix_of(path)}{SUFFIX}")
    if stored is None:
        return
    try:
        record = _Record.model_validate_json(stored)
    except ValidationError:
        raise InputError(
            redact(f"The {SUFFIX} beside {path} is damaged. Delete it, or run `raynpu prepare` again.")
        ) from None
    if (difference := record.fingerprint.difference(tokenizer.backend)) and record.tokens == _digest(file.tokens):
        was = " as it was then" if record.tokenizer == tokenizer.name else ""
        raise InputError(
            redact(
                f"data.tokenizer={tokenizer.name} is not the tokenizer that made {path}: {difference}.\n"
                f"Set data.tokenizer={record.tokenizer}{was}, or run `raynpu prepare` again with the one that you want."
            )
        )


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read(_MOST_BYTES)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _digest(tokens: Array) -> str:
    first = np.asarray(tokens[:_FIRST_TOKENS])
    return f"{len(tokens)} {xxhash.xxh3_64_hexdigest(first.tobytes())}"
