"""Text and Megatron token files."""

import shutil
import struct

import numpy as np
import pytest
import tokenizers

from raynpu import InputError
from raynpu.config.loading import load_config
from raynpu.data.text.token_files import megatron
from raynpu.data.text.tokenizing.chunks import cut_text, encode_chunks
from raynpu.data.text.tokenizing.tokenizer import Tokenizer, load_tokenizer
from raynpu.driver.plan import make_plan
from raynpu.tasks import section_types
from tests.support.runs import ENGINES, TINY_LM


def plan_for(path, *layers):
    return make_plan(load_config([TINY_LM, {"data.train": str(path)}, *layers], section_types))


@pytest.fixture
def pair(shared_data, tmp_path):
    for end in (".bin", ".idx"):
        shutil.copyfile(shared_data / f"megatron/meg-gpt2-openwebtext_text_document{end}", tmp_path / f"web{end}")
    return tmp_path / "web"


@pytest.fixture
def web_tokenizer(shared_data):
    return {"data.tokenizer": str(shared_data / "megatron/gpt2-tiny-vocab.json")}


def test_the_real_pair_is_read_whole(pair, web_tokenizer):
    opened = megatron.open_pair(str(pair))
    assert (len(opened.tokens), opened.documents, (opened.tokens == 4999).sum()) == (1_361_845, 1000, 1000)
    plans = [plan_for(name, web_tokenizer) for name in (pair, f"{pair}.bin", f"{pair}.idx")]
    assert len({plan.fingerprint for plan in plans}) == 1
    assert plans[0].task.model_config.vocab_size == 5120


def test_the_real_pair_trains_under_zero_2(train, pair, web_tokenizer):
    options = {
        "data": {"train": str(pair), "split": "949,50,1"},
        "train": {"steps": 30, "batch_size": 8},
        "optimizer.lr": 0.02,
    }
    run = train(TINY_LM, ENGINES["zero2"], web_tokenizer, options, workers=2)
    assert run.curve()[1] == pytest.approx(np.log(5120), abs=0.1) and run.result["metrics"]["val/loss"] < 7.6


def patch(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda bin, idx: bin.write_bytes(bin.read_bytes()[:-2]), "web.bin is truncated"),
        (lambda bin, idx: idx.write_bytes(idx.read_bytes()[:5000]), "web.idx is truncated"),
        (lambda bin, idx: idx.unlink(), "Cannot read .*web.idx"),
        (lambda bin, idx: patch(idx, 0, b"TNT"), "web.idx is not a Megatron index"),
        (lambda bin, idx: patch(idx, 17, b"\x07"), "type code 7"),
        (lambda bin, idx: patch(idx, 18, struct.pack("<Q", 2**62)), "web.idx is truncated"),
        (
            lambda bin, idx: patch(bin, 2 * 700_001, struct.pack("<H", 5000)),
            "token id 5000, beyond the vocabulary of 5000",
        ),
    ],
)
def test_a_damaged_pair_is_named(pair, web_tokenizer, damage, said):
    damage(pair.with_suffix(".bin"), pair.with_suffix(".idx"))
    with pytest.raises(InputError, match=said):
        plan_for(pair, web_tokenizer)


def test_an_explicit_vocabulary_stands_in_for_the_tokenizer(pair):
    with pytest.raises(InputError, match="beyond the vocabulary of 256"):
        plan_for(pair)
    assert plan_for(pair, "model.config.vocab_size=5000").task.model_config.vocab_size == 5000


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "Cannot read .*corpus.txt"),
        (b"", "corpus.txt is empty"),
        (b"too short", "fewer than one sample"),
        ("café ".encode("cp1252") * 50, "not utf-8 text. Set data.encoding"),
    ],
    ids=["missing", "empty", "short", "cp1252"],
)
def test_bad_text_is_named(tmp_path, content, said):
    if content is not None:
        (tmp_path / "corpus.txt").write_bytes(content)
    with pytest.raises(InputError, match=said):
        plan_for(tmp_path / "corpus.txt")


def test_the_encoding_and_the_place_of_a_text_change_nothing(tmp_path):
    fingerprints = set()
    for encoding, setting in (("utf-8", "utf-8"), ("utf-8-sig", "utf-8"), ("utf-16", "utf-16"), ("gb18030", "GB18030")):
        (tmp_path / f"{encoding} [1].txt").write_text("昇腾 trains. " * 40, encoding)
        fingerprints.add(plan_for(tmp_path / f"{encoding} [1].txt", f"data.encoding={setting}").fingerprint)
    assert len(fingerprints) == 1


@pytest.mark.parametrize(
    ("split", "sizes"), [("8,1,1", [800, 100, 100]), ("9,0,1", [900, 0, 100]), (None, [990, 10, 0])]
)
def test_a_split_cuts_by_tokens_in_order(tmp_path, split, sizes):
    text = "".join(f"{number:04d}" for number in range(250)).encode()
    (tmp_path / "corpus.txt").write_bytes(text)
    task = plan_for(tmp_path / "corpus.txt", {"data.split": split}).task
    parts = [bytes(part.tokens) if (part := task.dataset(name)) else b"" for name in ("train", "val", "test")]
    assert list(map(len, parts)) == sizes and b"".join(parts) == text
    assert bytes(task.dataset("train")[2].astype(np.uint8)) == text[32:49]


@pytest.mark.parametrize("kind", ["gpt2", "sentencepiece"])
def test_encoding_in_blocks_equals_encoding_at_once(shared_data, web_tokenizer, kind):
    text = (shared_data / "text/wikitext-2-raw/wiki.test.raw").read_text()[:60_000]
    tokenizer = load_tokenizer(web_tokenizer["data.tokenizer"])
    if kind == "sentencepiece":
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.train_from_iterator(
            text.splitlines(), tokenizers.trainers.BpeTrainer(vocab_size=600, show_progress=False)
        )
        tokenizer = Tokenizer(kind, backend)
    blocks = (text[start : start + 3000] for start in range(0, len(text), 3000))
    parts = encode_chunks(list(cut_text(blocks, tokenizer, "wiki")), tokenizer)
    assert len(parts) > 10
    assert [token for part in parts for token in part] == tokenizer.backend.encode(text).ids
