"""`raynpu.generate`, `export`, `plan` and `preview`, and records that are given from Python."""

import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import raynpu
from raynpu import InputError
from raynpu.driver.given_records import with_records_in_files
from tests.support.lm.chats import PLAIN, turns, write_lines
from tests.support.lm.tiny import save_model, save_tokenizer
from tests.support.runs import QUIET, ROOT, TINY_LM

TEMPLATE = "{{ mood or '' }}" + PLAIN.replace("'#'", "'</s>'")
ON_CPU = "cluster.device=cpu"
CHATS = [{"messages": turns(("user", f"{number}+1?"), ("assistant", str(number + 1)))} for number in range(8)]
CHAT_DATA = {"format": "chat", "chat_template": PLAIN, "seq_len": 16}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    save_model(folder, "llama", vocab_size=300)
    save_tokenizer(folder, chat_template=TEMPLATE)
    return folder


def test_a_batch_with_top_p_and_variables_is_answered_as_by_transformers(base):
    model = AutoModelForCausalLM.from_pretrained(base)
    tokenizer = AutoTokenizer.from_pretrained(base)
    options = {"temperature": 0.7, "top_k": 300, "top_p": 0.3}

    def expected(question, seed):
        messages = turns(("user", question))
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", mood="Glad.")
        torch.manual_seed(seed)
        output = model.generate(**inputs, do_sample=True, max_new_tokens=6, **options)
        return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    prompts = ["Why?", turns(("user", "Which order?")), "Why?"]
    answers = raynpu.generate(base, prompts, ON_CPU, max_tokens=6, chat_template_kwargs={"mood": "Glad."}, **options)
    assert answers == [expected("Why?", 0), expected("Which order?", 0), expected("Why?", 1)]


@pytest.mark.parametrize(
    ("prompt", "options", "said"),
    [
        ("?", {"top_p": 0}, "top_p must be"),
        ([], {}, "The prompt must be"),
        ("?", {"chat_template_kwargs": {"moood": 1}}, "'moood' .* does not read"),
        ("?", {"chat_template_kwargs": {"mood": 1}, "chat": False}, "chat is off"),
    ],
)
def test_generate_refuses_what_it_cannot_honour(base, prompt, options, said):
    with pytest.raises(InputError, match=said):
        raynpu.generate(base, prompt, ON_CPU, **options)


def test_export_writes_a_folder_that_transformers_loads(base, tmp_path):
    assert raynpu.export(base, tmp_path / "out", dtype="bf16")["folder"] == str(tmp_path / "out")
    exported, source = (
        AutoModelForCausalLM.from_pretrained(folder).lm_head.weight for folder in (tmp_path / "out", base)
    )
    assert exported.dtype == torch.bfloat16 and torch.equal(exported, source.bfloat16())


def test_plan_counts_records_from_python():
    summary = raynpu.plan(TINY_LM, {"data": {"train": ["Fifteen letters"] * 100, "val": ["Other words"]}})
    assert (summary["steps"], summary["train_samples"]) == (4, 99)


def shown(records):
    return raynpu.preview({"data": CHAT_DATA | {"train": records}}, samples=7)


def test_records_in_any_container_are_those_of_a_file(tmp_path):
    expected = shown(write_lines(tmp_path / "chats.jsonl", CHATS))
    table = pandas.DataFrame({"messages": [np.array(chat["messages"]) for chat in CHATS]})
    assert shown(CHATS) == shown(table) == shown([{"path": CHATS, "weight": 1}]) == expected


@pytest.mark.thorough
def test_a_hugging_face_dataset_is_read_as_its_records(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / ".venv/peers")])
    datasets = pytest.importorskip("datasets")
    calls = [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": {key: 1}}]} for key in "abc"]
    records = [{"messages": [*turns(("user", "?")), call]} for call in calls]
    dataset = datasets.Dataset.from_list(records)
    data = CHAT_DATA | {"seq_len": 128}
    assert raynpu.preview({"data": data, "data.train": dataset}) == raynpu.preview(
        {"data": data, "data.train": records}
    )
    with pytest.raises(InputError, match="Give one of them: test"):
        shown(datasets.DatasetDict(test=dataset))
    with pytest.raises(InputError, match="streamed"):
        shown(dataset.to_iterable_dataset())


def test_paths_stay_paths_and_bad_records_are_named():
    for corpora in (["my notes.txt", "/data/my tokens"], ["web", "books"], [{"path": "a b", "wieght": 1}]):
        assert with_records_in_files([{"data.train": corpora}]) == [{"data.train": corpora}]
    with pytest.raises(InputError, match=r"Record 2 of data\.train cannot be written as JSON"):
        shown([CHATS[0], {"messages": object()}])
    with pytest.raises(InputError, match=r"records\.jsonl, line 2, has no field"):
        shown([CHATS[0], {"message": "?"}])
    with pytest.raises(InputError, match="a submitted job cannot see this process"):
        raynpu.submit({"data.train": CHATS})


@pytest.mark.thorough
def test_a_run_on_records_resumes_with_them_or_without_and_not_with_others(tmp_path):
    job = {
        "run": {"name": "run", "storage": str(tmp_path)},
        "cluster": {"launcher": "local", "device": "cpu", "workers": 1},
    }
    first = raynpu.train(job, QUIET, TINY_LM, {"data": CHAT_DATA | {"train": CHATS}})
    assert len(list(Path(tmp_path, ".data").glob("*/records.jsonl"))) == 1
    assert raynpu.train(job, "train.steps=5").step == first.step + 1
    assert raynpu.train(job, {"data.train": CHATS}, "train.steps=6").step == first.step + 2
    with pytest.raises(InputError, match="cannot resume"):
        raynpu.train(job, {"data.train": CHATS[1:]}, "train.steps=7")
