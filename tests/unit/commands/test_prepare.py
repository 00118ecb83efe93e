"""Raw corpora, and the token files that are made from them."""

import gzip
import json
import struct
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import raynpu
from benchmarks.prepare import write_sparse_pair
from raynpu import InputError
from raynpu.commands.prepare import prepare
from raynpu.data.text import cache, encoding
from raynpu.data.text.reading import documents, records
from raynpu.data.text.token_files import megatron
from raynpu.data.text.tokenizing.tokenizer import load_tokenizer
from tests.support.runs import ROOT, run_raynpu
from tests.support.services import RayCluster
from tests.unit.data.text.test_corpus import plan_for

TEXTS = ["First one.\r\nIt has two lines.", "昇腾 trains\u2028on.", "The third, and the last of them all."]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()
TOKENS = b"".join(text.encode() + b"\0" for text in TEXTS)


def pair_of(prefix):
    return [Path(f"{prefix}{end}").read_bytes() for end in (".bin", ".idx")]


@pytest.fixture
def encode(tmp_path):
    def run(files, *settings, tokenizer="bytes", pattern=None):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content)
        inputs = [str(tmp_path / name) for name in ([pattern] if pattern else files)]
        return prepare([*inputs, "cluster.launcher=local", *settings], tokenizer, str(tmp_path / "out/corpus"))

    return run


def as_parquet(texts):
    sink = pyarrow.BufferOutputStream()
    parquet.write_table(pyarrow.table({"text": texts}), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


FORMS = {
    "plain.jsonl": LINES,
    "windows.JSONL": b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n \r\n").rstrip(),
    "members.json.gz": gzip.compress(LINES[:20]) + gzip.compress(LINES[20:]),
    "shard.jsonl.zst": pyarrow.compress(LINES, "zstd", asbytes=True),
    "table.parquet": as_parquet(TEXTS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_tokens_to_prepare_and_to_training(encode, tmp_path, name):
    written = encode({name: FORMS[name]})
    assert pair_of(written["prefix"])[0] == TOKENS and written["documents"] == 3
    assert plan_for(tmp_path / name).fingerprint == plan_for(written["prefix"]).fingerprint


def test_a_glob_is_read_in_order_and_text_gets_no_token(encode):
    files = {"2.txt.gz": gzip.compress(b"two\r\n"), "1.txt": b"one", "3.txt": b"", "4.jsonl": b'{"body": "four"}'}
    written = encode(files, "data.text_field=body", "data.separator=10", pattern="[1-4].*")
    assert pair_of(written["prefix"])[0] == b"onetwo\nfour\n" and written["documents"] == 3


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (b'{"text": "cut', "is not valid JSON"),
        (b'{"body": "a"}', "has no field 'text'. Set data.text_field .*'body'"),
        (b'{"text": null}', "has null in 'text'"),
        (b'["text"]', "is not a JSON object"),
        (b'{"text": "\\ud800"}', "holds half of a surrogate pair"),
        (b'{"text": "%s"}' % (b"long" * 100), "is longer than 100 characters"),
    ],
)
def test_a_bad_line_is_named_or_skipped_and_counted(encode, tmp_path, monkeypatch, caplog, line, said):
    monkeypatch.setattr(documents, "MOST_CHARACTERS", 100)
    monkeypatch.setattr(records, "MOST_CHARACTERS", 100)
    monkeypatch.setattr(documents, "BATCH_CHARACTERS", 150)
    files = {"a.jsonl": LINES + b"\n" + line + b"\n" + LINES}
    with pytest.raises(InputError, match=f"a.jsonl, line 5, {said}.*\nSet data.skip_bad_records=true"):
        encode(files)
    assert not list(tmp_path.glob("out/*"))
    written = encode(files, "data.skip_bad_records=true")
    assert written["skipped"] == 1 and pair_of(written["prefix"])[0] == 2 * TOKENS
    plan_for(tmp_path / "a.jsonl", "data.skip_bad_records=true")
    assert "a.jsonl: 1." in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.jsonl", '{"text": "café"}'.encode("cp1252"), "a.jsonl, line 1, is not utf-8 text. Set data.encoding"),
        ("a.jsonl.gz", gzip.compress(LINES)[:-20], "a.jsonl.gz: the compressed file is cut"),
        ("a.jsonl.zst", FORMS["shard.jsonl.zst"][:-20], "a.jsonl.zst: the compressed file is cut"),
        ("a.parquet", LINES, "Cannot read .*a.parquet"),
        ("a.parquet", as_parquet(["a", None]), "a.parquet, row 2, has null"),
        ("a.jsonl.xz", LINES, "is not text or JSON Lines"),
        ("a.jsonl", b"\n", "a.jsonl is empty"),
    ],
    ids=["cp1252", "gzip", "zstd", "parquet", "null", "xz", "empty"],
)
def test_a_bad_file_is_named(encode, name, content, said):
    with pytest.raises(InputError, match=said):
        encode({name: content})


def test_an_interrupted_run_leaves_the_earlier_pair_alone(encode, tmp_path, monkeypatch):
    earlier = pair_of(encode({"a.jsonl": LINES})["prefix"])

    def interrupt(*_):
        assert pair_of(tmp_path / "out/corpus") == earlier
        raise KeyboardInterrupt

    monkeypatch.setattr(megatron.Writer, "_end_document", interrupt)
    with pytest.raises(KeyboardInterrupt):
        encode({"a.jsonl": 2 * LINES})
    assert pair_of(tmp_path / "out/corpus") == earlier and len(list((tmp_path / "out").iterdir())) == 3


def test_training_encodes_the_same_content_once(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(cache, "write_corpus", lambda *given: calls.append(1) or encoding.write_corpus(*given))
    for name, repeats in (("a.jsonl", 7), ("moved.jsonl", 7), ("a.jsonl", 8)):
        (tmp_path / name).write_bytes(repeats * LINES)
        plan_for(tmp_path / name)
    assert len(calls) == 2


def test_the_type_widens_and_a_separator_is_asked_for(encode, tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{id}": id for id in range(70_000)}, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.save(path := str(tmp_path / "wide.json"))
    files = {"a.jsonl": b'{"text": "w69999 w5"}'}
    with pytest.raises(InputError, match=r"Set data\.separator"):
        encode(files, tokenizer=path)
    tokens = megatron.open_pair(encode(files, "data.separator=1", tokenizer=path)["prefix"]).tokens
    assert tokens.dtype == np.int32 and tokens.tolist() == [69_999, 5, 1]


def test_a_trained_bpe_spells_the_corpus(encode):
    written = encode({"a.jsonl": 20 * LINES}, tokenizer="bpe:280")
    tokenizer = load_tokenizer(written["tokenizer"])
    tokens = megatron.open_pair(written["prefix"]).tokens
    assert tokenizer.size == 280 and tokenizer.decode(tokens.tolist()) == 20 * "".join(TEXTS)
    assert (tokens == tokenizer.end_of_text).sum() == 60 and len(tokens) < 20 * len(TOKENS)
    with pytest.raises(InputError, match="line 1, is not valid JSON"):
        encode({"a.jsonl": b"{"}, tokenizer="bpe:280")


@pytest.fixture
def web(shared_data):
    prefix = shared_data / "megatron/meg-gpt2-openwebtext_text_document"
    tokens = megatron.open_pair(str(prefix)).tokens
    return prefix, tokens, (np.flatnonzero(tokens == 4999) + 1).tolist()


def test_rewriting_the_real_pair_reproduces_it(web, tmp_path):
    prefix, tokens, ends = web
    with megatron.writing(str(tmp_path / "again"), megatron.dtype_for(5000)) as writer:
        writer.add(tokens, ends)
    assert pair_of(tmp_path / "again") == pair_of(prefix)


def test_python_takes_paths_and_settings_and_names_what_else_it_is_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("v1.0=a.jsonl").write_bytes(LINES)
    options = {"output": tmp_path / "out", "tokenizer": "bytes"}
    for inputs, repeats in ((Path("v1.0=a.jsonl"), 1), (["v1.0=*.jsonl", Path("v1.0=a.jsonl")], 2)):
        written = raynpu.prepare(inputs, {"cluster": {"launcher": "local"}}, "data.separator=9", **options)
        assert pair_of(written["prefix"])[0] == repeats * TOKENS.replace(b"\0", b"\t")
    with pytest.raises(InputError, match=r"or one ray\.data\.Dataset, not dict"):
        raynpu.prepare([{"text": "a"}], **options)


@pytest.mark.slow
@pytest.mark.thorough
class TestOnRay:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls):
        with RayCluster("--num-cpus=2") as cluster:
            yield cluster

    def test_ray_makes_the_real_pair_from_its_text(self, cluster, web, web_vocabulary, tmp_path):
        prefix, tokens, ends = web
        tokenizer = load_tokenizer(web_vocabulary)
        lines = [
            json.dumps({"text": tokenizer.decode(ids[:-1].tolist())}) + "\n" for ids in np.split(tokens, ends[:-1])
        ]
        (tmp_path / "0.jsonl.gz").write_bytes(gzip.compress("".join(lines[:700]).encode(), 1))
        (tmp_path / "1.jsonl").write_text("".join(lines[700:]))
        options = ["cluster.workers=2", "--tokenizer", web_vocabulary, "--json"]
        done = run_raynpu("prepare", tmp_path / "*.jsonl*", "--output", tmp_path / "web", *options, env=cluster.env)
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["documents"] == 1000 and pair_of(tmp_path / "web") == pair_of(prefix)

    def test_a_dataset_gives_what_its_rows_give_in_a_file(self, cluster, tmp_path):
        cluster.python((ROOT / "tests/support/lm/with_datasets.py").read_text(), tmp_path)


def test_a_file_of_100_billion_tokens_is_planned_without_reading_it(tmp_path):
    write_sparse_pair(tmp_path / "huge", 10**11)
    assert plan_for(tmp_path / "huge").samples == (10**11 - 1_000_001) // 16


def write_documents(prefix, lengths, dtype="<u2"):
    with megatron.writing(prefix, np.dtype(dtype)) as writer:
        for number, length in enumerate(lengths):
            writer.add(np.full(length, number), [length])


LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=100)


@given(LENGTHS, st.sampled_from(["u1", "<u2", "<i4", "<i8"]))
def test_what_is_written_is_read(tmp_path_factory, lengths, dtype):
    prefix = str(tmp_path_factory.getbasetemp() / "round-trip")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(megatron, "_LONGEST_SEQUENCE", 16)
        write_documents(prefix, lengths, dtype)
    opened = megatron.open_pair(prefix)
    assert opened.tokens.tolist() == np.repeat(range(len(lengths)), lengths).tolist()
    assert (opened.documents, opened.sequences) == (len(lengths), sum(-(-length // 16) for length in lengths))


@given(LENGTHS, st.integers(0, 2000), st.binary(min_size=1, max_size=8) | st.just(struct.pack("<q", -1)), st.booleans())
def test_a_damaged_index_is_refused_or_harmless(tmp_path_factory, lengths, place, junk, is_cut):
    prefix = str(tmp_path_factory.getbasetemp() / "damaged")
    write_documents(prefix, lengths)
    data, index = pair_of(prefix)
    place %= len(index)
    Path(f"{prefix}.idx").write_bytes(index[:place] + (b"" if is_cut else junk + index[place + len(junk) :]))
    try:
        tokens = megatron.open_pair(prefix).tokens
    except InputError as error:
        assert prefix in str(error)
    else:
        assert not is_cut and tokens.tobytes() == data
