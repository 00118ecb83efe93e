"""Multiple choice and LAMBADA, during a run and on their own."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from raynpu import InputError
from raynpu.driver.plan import make_plan
from tests.support.download_models import cached_model
from tests.support.runs import ENGINES, TINY_LM

WORDS = ["the", "a", "class", "of", "function", "zq", "is", "xxxxxx"]
QUESTIONS = [
    {"context": f"{word} and", "choices": [f" {other}" for other in (WORDS * 2)[n : n + 2 + n % 3]], "answer": n % 2}
    for n, word in enumerate([*WORDS, *WORDS[:3]])
]


def benchmarks_in(folder, questions=QUESTIONS):
    (folder / "quiz.jsonl").write_text("".join(json.dumps(question) + "\n" for question in questions))
    (folder / "last.jsonl").write_text("".join(json.dumps({"text": f"It is {word}"}) + "\n" for word in WORDS[:5]))
    quiz = {"name": "quiz", "kind": "multiple_choice", "path": str(folder / "quiz.jsonl")}
    return {"eval.benchmarks": [quiz, {"name": "last", "kind": "lambada", "path": str(folder / "last.jsonl")}]}


@torch.no_grad()
def log_probability(model, context, ending):
    tokens = torch.tensor(list((context + ending).encode()))
    each = model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])
    return each[-len(ending) :].sum().item()


@pytest.mark.parametrize(
    "engine", ["zero3", *(pytest.param(name, marks=pytest.mark.thorough) for name in ("ddp", "fsdp"))]
)
def test_benchmarks_during_a_run_score_as_transformers_does(train, tmp_path, engine):
    run = train(TINY_LM, ENGINES[engine], benchmarks_in(tmp_path), "eval.every=2", "data.seq_len=32", workers=3)
    model = AutoModelForCausalLM.from_pretrained(run.folder / "model")
    metrics = run.result["metrics"]
    right = right_by_length = 0
    for question in QUESTIONS:
        scores = torch.tensor([log_probability(model, question["context"], choice) for choice in question["choices"]])
        lengths = torch.tensor([len(choice) - 1 for choice in question["choices"]])
        right += int(scores.argmax()) == question["answer"]
        right_by_length += int((scores / lengths).argmax()) == question["answer"]
    assert metrics["val/quiz/accuracy"] == right / 11 != metrics["val/quiz/accuracy_by_length"] == right_by_length / 11
    total = sum(log_probability(model, "It is", f" {word}") for word in WORDS[:5])
    assert metrics["val/last/loss"] == pytest.approx(-total / metrics["val/last/tokens"], abs=1e-5)
    assert list(run.curve("val/quiz/accuracy")) == list(run.curve("val/last/accuracy")) == list(run.curve("val/loss"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answer": 2}, "an index from 0 to 1"),
        ({"choices": [" a"]}, "a list of 2"),
        ({"context": None}, "'context'"),
        ({"choices": ["a", "b"]}, "no space between"),
    ],
)
def test_a_bad_question_is_refused_before_the_run_with_its_line(train, tmp_path, change, message):
    with pytest.raises(InputError, match=rf"quiz\.jsonl, line 2.*{message}"):
        make_plan(train.config(TINY_LM, benchmarks_in(tmp_path, [QUESTIONS[0], QUESTIONS[0] | change])))


@pytest.mark.parametrize("kind", ["multiple_choice", "lambada"])
def test_what_is_too_long_matters_only_among_the_samples_that_are_scored(train, tmp_path, kind):
    question = QUESTIONS[0] | {"text": "It is"}
    long = question | {"choices": [" a", " " + "b" * 40], "text": "It " + "b" * 40}
    records = [{"text": each["text"]} if kind == "lambada" else each for each in (question, question, long)]
    (path := tmp_path / "long.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))

    def planned(most):
        during = {"eval.benchmarks": [{"name": "b", "kind": kind, "path": str(path), "max_samples": most}]}
        alone = {"eval": {"benchmark": kind, "max_samples": 2}, "data.val": str(path)}
        return make_plan(train.config(TINY_LM, during, alone)).task

    assert len(planned(2).benchmarks["b"].samples) == len(planned(2).dataset("val")) == 2
    with pytest.raises(InputError, match=r"long\.jsonl, line 3, .* 41 tokens.* Set data\.seq_len"):
        planned(3)


@pytest.mark.thorough
def test_pythia_70m_on_piqa(train, shared_data):
    model = cached_model("EleutherAI/pythia-70m", "model.safetensors")
    settings = {"data.val": str(shared_data / "text/piqa/valid_first300.jsonl"), "eval.benchmark": "multiple_choice"}
    metrics = train.evaluate(model, settings, "data.seq_len=512", "train.batch_size=4", workers=2).metrics
    assert (metrics["val/accuracy"], metrics["val/accuracy_by_length"]) == (188 / 300, 179 / 300)
