"""Remembering words gives the tokens that the tokenizers library gives for the whole text."""

import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from raynpu.data.text.tokenizing import words
from raynpu.data.text.tokenizing.tokenizer import Tokenizer, load_tokenizer

PARTS = [*"  ab1.'\n\r\t\x1c\x85\xa0\u180e\u2000\u3000\u0301昇▁", "'s", "  ", "12", "the", "<|endoftext|>", "<m>"]
TEXTS = st.lists(st.lists(st.sampled_from(PARTS), max_size=30).map("".join), max_size=4)


def split_by(expression):
    split = pre_tokenizers.Split(Regex(expression), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def trained(pre_tokenizer=None, normalizer=None, added=()):
    """Its merges cross every place, so a wrong cut changes the tokens."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator([first + second for first in PARTS for second in PARTS], trainer)
    backend.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.normalizer = normalizer
    backend.add_tokens(["<|endoftext|>", *added])
    return Tokenizer("trained", backend)


def like_llama_2(texts, unknown="<unk>"):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token=unknown, fuse_unk=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.train_from_iterator(
        texts, tokenizers.trainers.BpeTrainer(special_tokens=["<unk>", "<m>"], show_progress=False)
    )
    return Tokenizer("trained", backend)


BY_WORDS = {
    "llama2": like_llama_2(["   ", "  the", "ab", "'s", "12.", "a\n\t"]),
    "gpt2": trained(),
    "prefixed": trained(pre_tokenizers.ByteLevel(), added=[AddedToken("<m>", lstrip=True)]),
    "neox": trained(normalizer=normalizers.NFC(), added=["  ", "   "]),
    "qwen2": trained(split_by(PRETOKENIZE_REGEX), normalizers.NFC()),
    "llama3": trained(split_by(PRETOKENIZE_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))),
}
WHOLE = {
    "dropping": like_llama_2(["   ", "ab"], unknown=None),
    "merged words": like_llama_2(["a b"]),
    "unsplit": trained(pre_tokenizers.ByteLevel(use_regex=False)),
    "trailing space": trained(split_by(r"\S+ ?")),
    "prepending": trained(normalizer=normalizers.Prepend("a")),
    "phrase": trained(added=["a b"]),
    "stripping": trained(added=[AddedToken("<m>", rstrip=True)]),
}


def assert_as_the_library(tokenizer, texts):
    expected = [tokenizer.backend.encode(text, add_special_tokens=False).ids for text in texts]
    assert [ids.tolist() for ids in tokenizer.encode_in_bulk(texts)] == expected


@pytest.mark.parametrize("name", BY_WORDS | WHOLE)
@settings(max_examples=150)
@given(TEXTS)
@example(["a b <m> b", "", " a", "a \n b  "])
def test_any_text_has_the_librarys_tokens(name, texts):
    tokenizer = (BY_WORDS | WHOLE)[name]
    assert words.can_encode_by_word(tokenizer.backend) == (name in BY_WORDS)
    assert_as_the_library(tokenizer, texts)


def test_pythia_encodes_wikitext_alike_while_its_memory_overflows(pythia_14m, shared_data, monkeypatch):
    monkeypatch.setattr(words, "_MOST_BYTES", 100_000)
    tokenizer = load_tokenizer(pythia_14m)
    lines = (shared_data / "text/wikitext-2-raw/wiki.test.raw").read_text().splitlines(keepends=True)
    assert words.can_encode_by_word(tokenizer.backend)
    for start in range(0, 1000, 50):
        assert_as_the_library(tokenizer, lines[start : start + 50])
