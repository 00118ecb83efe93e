"""Mixtures, sliding windows, bits per byte and LAMBADA."""

import math
from collections import Counter

import numpy as np
import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from raynpu import InputError
from raynpu.data.text.mixture import Interleaved, Mixture
from raynpu.data.text.tokenizing.tokenizer import Tokenizer, load_tokenizer
from raynpu.data.text.windows import IGNORED, ScoredWindows, Windows
from raynpu.tasks.lm.scores import collate_scored
from tests.support.runs import TINY_LM
from tests.unit.models.causal_lm.test_model import make_task

BYTES = load_tokenizer("bytes")


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.thorough
def test_pythia_scores_wikitext_as_with_transformers_alone(train, shared_data, pythia_14m, tmp_path, workers):
    with open(shared_data / "text/wikitext-2-raw/wiki.test.raw", "rb") as file:
        (tmp_path / "wiki.txt").write_bytes(b"".join(file.readlines()[:200]))
    options = {"data": {"val": str(tmp_path / "wiki.txt"), "seq_len": 512}, "engine.precision": "fp32"}
    metrics = train.evaluate(pythia_14m, options, "train.micro_batch_size=4", workers=workers).metrics
    assert metrics["val/tokens"] == 22_951 and metrics["val/loss"] == pytest.approx(5.0217, abs=0.001)
    bits = metrics["val/loss"] * 22_951 / math.log(2)
    assert metrics["val/bits_per_byte"] == pytest.approx(
        bits / len((tmp_path / "wiki.txt").read_text().encode()), rel=1e-4
    )


@pytest.mark.thorough
def test_pythia_gets_57_of_lambada_right(train, shared_data, pythia_14m):
    passages = {"data.val": str(shared_data / "text/lambada/lambada_test_first500.jsonl")}
    metrics = train.evaluate(pythia_14m, passages, "eval.benchmark=lambada", workers=2).metrics
    assert (metrics["val/accuracy"], metrics["val/passages"]) == (57 / 500, 500)


def test_a_mixture_has_a_loss_for_each_corpus_and_a_window_slides(train, tmp_path):
    texts = {"digits": "0123456789" * 40, "words": "to be or not to be, " * 30}
    for name, text in texts.items():
        (tmp_path / f"{name}.txt").write_text(text)
    corpora = [{"path": str(tmp_path / f"{name}.txt"), "weight": weight} for weight, name in enumerate(texts, 1)]
    options = {"data": {"train": corpora, "split": "8,1,1"}, "eval.max_samples": None, "optimizer.lr": 0.02}
    run = train(TINY_LM, options, workers=2)
    model = AutoModelForCausalLM.from_pretrained(run.folder / "model")

    def loss_of(text, stride):
        ids = torch.tensor(list(text.encode()))
        losses = []
        for target in range(1, len(ids)):
            start = max(math.ceil((target - 16) / stride), 0) * stride
            losses.append(-model(ids[None, start:target]).logits[0, -1].log_softmax(0)[ids[target]].item())
        return np.mean(losses)

    slid = train.evaluate(run.folder, "eval.split=test", "eval.stride=5", workers=3).metrics
    for name, text in texts.items():
        tenth = len(text) // 10
        assert run.result["metrics"][f"val/loss/{name}"] == pytest.approx(
            loss_of(text[-2 * tenth : -tenth], 16), abs=1e-5
        )
        assert slid[f"test/loss/{name}"] == pytest.approx(loss_of(text[-tenth:], 5), abs=1e-5)
    assert slid["test/tokens"] == 98 and slid["test/bits_per_byte"] == pytest.approx(slid["test/loss"] / math.log(2))
    with pytest.raises(InputError, match=r"the weights in data\.train were"):
        train(TINY_LM, options, {"data.train": [corpora[0] | {"weight": 5}, corpora[1]]}, "train.steps=8")


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 9)), min_size=2, max_size=4))
def test_an_epoch_of_a_mixture_follows_the_weights_and_holds_every_sample(corpora):
    sizes, weights = zip(*corpora, strict=True)
    parts = [Windows("", np.arange(size + 1) + 50 * corpus, 1, 256) for corpus, size in enumerate(sizes)]
    mixture = Mixture(parts, weights)
    seen = Counter(int(mixture[index][0]) for index in range(len(mixture)))
    for corpus, (size, weight) in enumerate(corpora):
        counts = [seen[50 * corpus + sample] for sample in range(size)]
        assert min(counts) >= max(max(counts) - 1, 1)
        assert sum(counts) == pytest.approx(len(mixture) * weight / sum(weights), abs=2)


@given(st.lists(st.integers(2, 60), min_size=1, max_size=4), st.integers(1, 12), st.integers(1, 12))
def test_every_target_is_scored_once(sizes, one, other):
    streams = [np.arange(size) + 60 * corpus for corpus, size in enumerate(sizes)]
    samples = Interleaved([ScoredWindows("", tokens, max(one, other), 256, min(one, other)) for tokens in streams])
    batch = collate_scored([samples[index] for index in range(len(samples))], BYTES)
    assert batch["corpus"][: len(sizes)].tolist() == list(range(len(sizes)))
    for corpus, tokens in enumerate(streams):
        targets = batch["targets"][batch["corpus"] == corpus]
        assert targets[targets != IGNORED].tolist() == tokens[1:].tolist()


def test_a_sentencepiece_vocabulary_knows_its_bytes():
    pieces = ["a", "▁", "é", "▁é", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, [("▁", "é")], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    decoders = tokenizers.decoders
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    tokenizer = Tokenizer("pieces", backend)
    text = "a é 训练 aé"
    assert tokenizer.byte_lengths[tokenizer.encode([text])[0]].sum() == len(text.encode())


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("eval.flip=true", "eval.flip applies to task=segmentation only"),
        ("eval.scales=[0.5]", "eval.scales applies"),
        ("eval.stride=17", "above data.seq_len=16"),
        ("eval.benchmark=lambada", "in data.val"),
        ("data.train=[{path: a, weight: 1}, b]", "a weight for every corpus or for none"),
        ("data.train=[{path: a, weight: 0}]", "some corpus a weight above 0"),
        ("data.train=[{path: a, wieght: 1}]", "Unknown key data.train.0.wieght"),
    ],
)
def test_a_bad_setting_is_refused(override, said):
    with pytest.raises(InputError, match=said):
        make_task(override)
