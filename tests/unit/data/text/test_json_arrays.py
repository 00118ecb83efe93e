"""A JSON array gives the same records as JSON Lines, up to a limit of size."""

import gzip
import json
import os

import pytest

from raynpu import InputError
from raynpu.data.text import cache
from raynpu.data.text.chat.encoding import ChatEncoder
from raynpu.data.text.reading import documents
from raynpu.data.text.schema import DataConfig

RECORDS = [{"b": "昇腾 🏿\u2028\n", "a": [1e-7, 10**30, None]}, {"a": {"x": "],"}}, {"a": "café"}]


def read(path, content, **settings):
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    data = DataConfig(**settings)
    batches = documents.read_objects([str(path)], data, None)
    return [record for batch in batches for record in batch.parsed(data, dict)[0]]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.json.gz"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "gb18030"])
def test_arrays_and_lines_give_the_same_records(tmp_path, name, encoding):
    indented = "\ufeff\r\n" + json.dumps(RECORDS, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    for text in (json.dumps(RECORDS), indented, "\n".join(map(json.dumps, RECORDS))):
        # Comparing the JSON also compares the order of the fields.
        assert json.dumps(read(tmp_path / name, text.encode(encoding), encoding=encoding)) == json.dumps(RECORDS)
    assert read(tmp_path / name, "[ ]".encode(encoding), encoding=encoding) == []


@pytest.mark.parametrize(
    ("item", "said"), [(b"3", "is not a JSON object"), (b"null", "is not a JSON object"), (b'"\xff"', "is not utf-8")]
)
def test_a_bad_item_is_named_or_skipped(tmp_path, monkeypatch, item, said):
    monkeypatch.setattr(documents, "BATCH_CHARACTERS", 100)
    content = b'[{"a": 1}, {"a": 2}, %s, {"a": 4}]' % item
    with pytest.raises(InputError, match=rf"a\.json, item 3, {said}"):
        read(tmp_path / "a.json", content)
    assert read(tmp_path / "a.json", content, skip_bad_records=True) == [{"a": 1}, {"a": 2}, {"a": 4}]


@pytest.mark.parametrize("rest", [b'{"a": 2', b'{"a": 2}', b'{"a": 2}] []'])
def test_an_array_that_is_not_valid_json_is_refused_with_its_line(tmp_path, rest):
    with pytest.raises(InputError, match=r"a\.json, line 2, is not valid JSON"):
        read(tmp_path / "a.json", b'[{"a": 1},\n' + rest, skip_bad_records=True)


def test_an_array_over_the_limit_is_refused_before_it_is_read(tmp_path, monkeypatch):
    path = tmp_path / "a.json"
    path.write_text('[{"a": 1},')
    os.truncate(path, 9 << 30)
    monkeypatch.setattr(cache, "_digest", lambda path: pytest.fail("The file was read."))
    with pytest.raises(InputError, match=r"a\.json is over 8 GiB.*Save it as JSON Lines"):
        cache.cached_tokens(str(path), ChatEncoder(DataConfig(format="chat"), None))


def test_the_limit_applies_after_decompression_and_not_to_json_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "_MOST_ARRAY_BYTES", 1000)
    with pytest.raises(InputError, match="Save it as JSON Lines"):
        read(tmp_path / "a.json.gz", json.dumps(100 * RECORDS).encode())
    assert len(read(tmp_path / "a.json", b'{"a": 1}\n' * 200)) == 200
