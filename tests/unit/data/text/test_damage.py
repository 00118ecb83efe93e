"""A corpus that is cut or damaged is refused by name, and is never silently shorter."""

import bz2
import gzip
import json
import random
import re

import pyarrow
import pytest
from pyarrow import parquet

from raynpu import InputError
from raynpu.data.text.reading.documents import read_batches
from raynpu.data.text.reading.records import Skipped
from raynpu.data.text.schema import DataConfig
from raynpu.data.text.tokenizing.tokenizer import load_tokenizer

TEXTS = [f"第{number}条: café {number**5}" for number in range(1, 7)]
BYTES = load_tokenizer("bytes")


def as_lines(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)


def read(path, **settings):
    data = DataConfig(**settings)
    texts = []
    skipped = Skipped()
    for chunk in read_batches([str(path)], data, BYTES):
        some, bad = chunk.texts(data)
        texts = texts + some
        skipped = skipped + bad
    return texts, skipped


def assert_keeps(path, whole, line, **settings):
    with pytest.raises(InputError, match=rf"{re.escape(path.name)}, line {line}, "):
        read(path, **settings)
    texts, skipped = read(path, skip_bad_records=True, **settings)
    assert texts == whole and skipped.count == 1 and f"line {line}, " in str(skipped)


@pytest.mark.parametrize("encoding", ["utf-8", "gb18030", "utf-16-le"])
def test_lines_that_are_cut_at_any_byte(tmp_path, encoding):
    path = tmp_path / "cut.jsonl"
    content = as_lines(TEXTS).encode(encoding)
    for end in range(1, len(content)):
        path.write_bytes(content[:end])
        text = content[:end].decode(encoding, "replace")
        if text.endswith(("}", "\n")):
            assert read(path, encoding=encoding)[0] == TEXTS[: text.count("}")]
        else:
            assert_keeps(path, TEXTS[: text.count("\n")], text.count("\n") + 1, encoding=encoding)


@pytest.mark.parametrize("junk", [b"\xff", b"\0"])
def test_lines_that_are_damaged_at_any_byte(tmp_path, junk):
    path = tmp_path / "damaged.jsonl"
    content = as_lines(TEXTS).encode()
    for place in (place for place, byte in enumerate(content) if byte != ord("\n")):
        path.write_bytes(content[:place] + junk + content[place + 1 :])
        line = content[:place].count(b"\n")
        assert_keeps(path, TEXTS[:line] + TEXTS[line + 1 :], line + 1)


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}


def assert_refused(path):
    """Skipping bad records does not apply to a damaged compressed file."""
    with pytest.raises(InputError, match=rf"{re.escape(path.name)}: the compressed file is cut or damaged"):
        list(read_batches([str(path)], DataConfig(skip_bad_records=True), BYTES))


@pytest.mark.parametrize("kind", ["jsonl", "txt"])
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_file_that_is_cut_at_any_byte_is_refused(tmp_path, kind, suffix):
    first, second = (COMPRESSORS[suffix](as_lines(texts).encode()) for texts in (TEXTS[:4], TEXTS[4:]))
    content = first + second
    path = tmp_path / f"cut.{kind}.{suffix}"
    # A cut exactly between two members leaves a valid file.
    for end in set(range(len(content))) - {len(first)}:
        path.write_bytes(content[:end])
        assert_refused(path)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_long_compressed_file_is_read_whole_or_refused(tmp_path, suffix):
    chance = random.Random(0)
    texts = [chance.randbytes(100).hex() for _ in range(6000)]
    content = b"".join(COMPRESSORS[suffix](as_lines(half).encode()) for half in (texts[:3000], texts[3000:]))
    path = tmp_path / f"long.jsonl.{suffix}"
    path.write_bytes(content)
    assert read(path) == (texts, Skipped())
    for damaged in (content[:-1], content[: 1 << 16], content[:-200_000] + b"\xff" * 200_000):
        path.write_bytes(damaged)
        assert_refused(path)


def test_a_parquet_file_that_is_cut_is_refused_by_name(tmp_path):
    parquet.write_table(pyarrow.table({"text": TEXTS}), path := tmp_path / "cut.parquet")
    content = path.read_bytes()
    for end in (0, 4, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:end])
        with pytest.raises(InputError, match=r"cut\.parquet"):
            read(path, skip_bad_records=True)
