"""Expands a corpus's name or glob into files, and tells each file's format by its name."""

import glob
import os

from raynpu.errors import InputError

_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_FORMATS = {".jsonl": "lines", ".ndjson": "lines", ".json": "lines", ".parquet": "parquet"}
_UNSUPPORTED = (".xz", ".zip", ".tar", ".tgz", ".7z", ".arrow", ".npy", ".bin", ".idx")
_TABLES = (".csv", ".tsv")


def files_of(pattern: str) -> list[str]:
    """Returns the named file, or a glob's matches in sorted order. Raises instead of skipping a match."""
    if "://" in pattern:
        raise InputError("A corpus must be files on a mounted filesystem, not an address.")
    if os.path.isdir(pattern):
        raise InputError(f"{pattern} is a folder. Name its files with a glob, such as '{pattern}/*.jsonl'.")
    matches = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
    folders = set(filter(os.path.isdir, matches))
    files = [path for path in matches if path not in folders]
    reached = {os.path.dirname(path.rstrip("/")) for path in matches}
    for folder in sorted(folders):
        if folder.rstrip("/") not in reached and glob.glob(os.path.join(glob.escape(folder), "*")):
            raise InputError(
                f"{pattern} matches the folder {folder}, whose files would not be read. Name files at any depth with "
                "a glob such as 'data/**/*.jsonl', or narrow this one."
            )
    if not files:
        raise InputError(f"Cannot read {pattern}: no file has that name or matches it.")
    for path in files:
        if not os.path.exists(path):
            raise InputError(f"{path} is a link to a file that does not exist. Restore the file, or remove the link.")
        if not os.path.isfile(path):
            raise InputError(f"{path} is a pipe or a device. A corpus is read more than once, so save it as a file.")
        format_of(path)
    return files


def format_of(path: str) -> tuple[str, str | None]:
    """Returns the format and the compression, both by the file's name."""
    stem, end = os.path.splitext(path.lower())
    codec = _CODECS.get(end)
    end = os.path.splitext(stem)[1] if codec else end
    if end in _UNSUPPORTED or (codec and end == ".parquet"):
        raise InputError(f"{path} is not text or JSON Lines (plain, .gz, .zst or .bz2), or Parquet.")
    if end in _TABLES:
        raise InputError(
            f"{path} is a table, whose columns raynpu does not read. Save it as JSON Lines or Parquet, or name it "
            ".txt to train on it as plain text."
        )
    return _FORMATS.get(end, "text"), codec
