"""Reads the small text files that describe Ascend nodes."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from raynpu.errors import InputError

MAX_BYTES = 16 * 2**20  # a rank table for ten thousand chips takes about 3 MB

T = TypeVar("T")


def parse_file(path: str | Path, parse: Callable[[str], T]) -> T:
    """Reads a UTF-8 file and returns `parse` of its text. Every failure is an InputError that names the file."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"the file is larger than the limit of {MAX_BYTES >> 20} MiB.")
        return parse(data.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: cannot read the file: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
