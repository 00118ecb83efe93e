"""Corpora that are cut or damaged, at every byte, against the standard library's decompressors."""

import bz2
import gzip
import json
import random
import re
import zlib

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


def readable_part(content, decompressor):
    readable = b""
    for place in range(len(content)):
        try:
            readable += decompressor.decompress(content[place : place + 1])
        except zlib.error:
            break
    return readable


def test_a_gzip_stream_that_is_cut_at_any_byte(tmp_path):
    path = tmp_path / "cut.jsonl.gz"
    content = gzip.compress(as_lines(TEXTS).encode())
    for end in range(len(content)):
        path.write_bytes(content[:end])
        whole = readable_part(content[:end], zlib.decompressobj(31)).count(b"}")
        assert_keeps(path, TEXTS[:whole], whole + 1)


@pytest.mark.parametrize("suffix", ["bz2", "zst"])
def test_a_stream_of_blocks_that_is_cut_at_any_byte(tmp_path, suffix):
    compress = bz2.compress if suffix == "bz2" else lambda content: pyarrow.compress(content, "zstd", asbytes=True)
    first, second = (compress(as_lines(texts).encode()) for texts in (TEXTS[:4], TEXTS[4:]))
    path = tmp_path / f"cut.jsonl.{suffix}"
    for end in range(1, len(second)):
        path.write_bytes(first + second[:end])
        texts, _ = read(path, skip_bad_records=True)
        assert len(texts) >= 4
        assert_keeps(path, TEXTS[: len(texts)], len(texts) + 1)


@pytest.mark.parametrize("damage", ["cut", "overwritten"])
def test_a_long_stream_keeps_every_record_before_the_damage(tmp_path, damage):
    chance = random.Random(0)
    texts = [f"{chance.random()} " * 9 for _ in range(20_000)]
    packer = zlib.compressobj(wbits=31)
    path = tmp_path / "long.jsonl.gz"
    good = packer.compress(as_lines(texts).encode()[:-50]) + packer.flush(zlib.Z_FULL_FLUSH)
    path.write_bytes(good + (b"" if damage == "cut" else b"\xff" * 100_000))
    assert_keeps(path, texts[:-1], len(texts))


def test_compressed_text_that_is_cut_is_named_with_its_line(tmp_path):
    packer = zlib.compressobj(wbits=31)
    path = tmp_path / "cut.txt.gz"
    path.write_bytes(packer.compress("one\ntwo\n第三".encode()[:-1]) + packer.flush(zlib.Z_FULL_FLUSH))
    with pytest.raises(InputError, match=r"cut\.txt\.gz, line 3, "):
        list(read_batches([str(path)], DataConfig(), BYTES))
    passages = list(read_batches([str(path)], DataConfig(skip_bad_records=True), BYTES))
    assert "".join(chunk.text for passage in passages for chunk in passage.chunks) == "one\ntwo\n第"
    assert passages[-1].skipped.count == 1


def test_a_parquet_file_that_is_cut_is_refused_by_name(tmp_path):
    parquet.write_table(pyarrow.table({"text": TEXTS}), path := tmp_path / "cut.parquet")
    content = path.read_bytes()
    for end in range(len(content)):
        path.write_bytes(content[:end])
        with pytest.raises(InputError, match=r"cut\.parquet"):
            read(path, skip_bad_records=True)
