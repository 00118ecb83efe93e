"""Which tokens of which records are trained on, and what is refused. Tokens are bytes."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from raynpu import InputError
from raynpu.commands.preview import preview_samples
from raynpu.config.loading import load_config
from raynpu.tasks import create_task, section_types
from tests.support.lm.chats import PLAIN, turns, write_lines

QUESTION = turns(("user", "2+2?"))
GOOD = turns(("assistant", "4"))
BAD = turns(("assistant", "five"))
PAIR = {"prompt": QUESTION, "chosen": GOOD, "rejected": BAD}
FORMS = {
    "TRL": PAIR,
    "TRL, implicit": {"chosen": QUESTION + GOOD, "rejected": QUESTION + BAD},
    "UltraFeedback": {"prompt": "2+2?", "prompt_id": "a", "chosen": QUESTION + GOOD, "rejected": QUESTION + BAD}
    | {"messages": QUESTION + GOOD, "score_chosen": 8.0, "score_rejected": 2.0},
    "Orca": {"system": "", "question": "2+2?", "chosen": "4", "rejected": "five"},
    "LLaMA-Factory, Alpaca": {"instruction": "2+2?", "input": "", "chosen": "4", "rejected": "five"},
    "LLaMA-Factory, ShareGPT": {"conversations": [{"from": "human", "value": "2+2?"}]}
    | {"chosen": {"from": "gpt", "value": "4"}, "rejected": {"from": "gpt", "value": "five"}},
    "ms-swift": {"messages": QUESTION + GOOD, "rejected_response": "five"},
    "ms-swift, turns": {"messages": QUESTION + GOOD, "rejected_response": BAD},
    "ms-swift, whole": {"messages": QUESTION + GOOD, "rejected_messages": QUESTION + BAD},
    "ms-swift, query": {"query": "2+2?", "response": "4", "rejected_response": "five"},
}


def config_for(folder, records, *layers):
    path = records if isinstance(records, str) else write_lines(folder / "pairs.jsonl", records)
    data = {"chat_template": PLAIN, "train": path, "split": "1,0,0"}
    return load_config([{"task": "dpo", "data": data}, *layers], section_types)


def task_for(folder, records, *layers):
    task = create_task(config_for(folder, records, *layers))
    task.data_spec.check(["train", "val"])
    return task


def marked(task, split="train"):
    """Each pair's two rows, with the targets in brackets."""

    def text(row):
        start = (row.targets != -100).argmax()
        return f"{bytes(row.inputs[: start + 1].tolist()).decode()}[{bytes(row.targets[start:].tolist()).decode()}]"

    pairs = task.dataset(split)
    return [tuple(map(text, pairs[index])) for index in range(len(pairs))]


@pytest.mark.parametrize("form", FORMS)
def test_each_trainers_form_gives_the_same_pair(tmp_path, form):
    assert marked(task_for(tmp_path, [FORMS[form]])) == [("U:2+2?|A:[4#]", "U:2+2?|A:[five#]")]


def test_earlier_turns_the_system_and_tools_are_prompt_and_an_answer_may_be_empty_or_a_call(tmp_path):
    call = {"from": "function_call", "value": '{"name": "add", "arguments": {}}'}
    records = [
        {"instruction": "2+2?", "system": "Add.", "history": [["1+1?", "2"]], "chosen": "4", "rejected": ""},
        {"conversations": [{"from": "human", "value": "?"}], "tools": '[{"name": "add"}]', "chosen": call}
        | {"rejected": {"from": "gpt", "value": "No"}},
    ]
    tools = 'T:{"type": "function", "function": {"name": "add"}}|U:?|A:'
    assert marked(task_for(tmp_path, records)) == [
        ("S:Add.|U:1+1?|A:2#U:2+2?|A:[4#]", "S:Add.|U:1+1?|A:2#U:2+2?|A:[#]"),
        (tools + '[{"name": "add", "arguments": {}}#]', tools + "[No#]"),
    ]


def test_plain_strings_get_no_template_unless_asked(tmp_path):
    records = [{"prompt": "2+2 is", "chosen": " 4", "rejected": " five"}]
    assert marked(task_for(tmp_path, records)) == [("2+2 is[ 4\0]", "2+2 is[ five\0]")]
    assert marked(task_for(tmp_path, records, "data.format=chat")) == [("U:2+2 is|A:[ 4#]", "U:2+2 is|A:[ five#]")]
    with pytest.raises(InputError, match=r"line 2, is a conversation.*data\.format=chat"):
        task_for(tmp_path, [*records, PAIR])


def test_a_list_joins_parquet_and_a_json_array(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([PAIR]), table := tmp_path / "a.parquet")
    (array := tmp_path / "b.json").write_text(json.dumps([PAIR | {"chosen": BAD, "rejected": GOOD}]))
    task = task_for(tmp_path, str(table), {"data.train": [str(table), str(array)]})
    assert [chosen for chosen, _ in marked(task)] == ["U:2+2?|A:[4#]", "U:2+2?|A:[five#]"]
    assert task.data_spec.origin_of(task.dataset("train"), 1) == f"{array}, item 1"
    with pytest.raises(InputError, match="take no weight"):
        task_for(tmp_path, str(table), {"data.train": [{"path": str(table), "weight": 2}]})


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"messages": QUESTION + GOOD}, "has no worse answer.*task=lm"),
        ({"prompt": QUESTION, "rejected": BAD}, "nothing in 'chosen'"),
        ({"chosen": QUESTION + GOOD, "rejected": turns(("user", "3+3?")) + BAD}, "different prompts"),
        ({"messages": QUESTION, "rejected_response": "five"}, "has no chosen answer"),
        ({"chosen": GOOD, "rejected": BAD}, "has no prompt"),
        (PAIR | {"chosen": [GOOD[0] | {"weight": 0}]}, "weight 0"),
        (PAIR | {"margin": 0.5}, "has 'margin'"),
        (PAIR | {"images": ["a.png"]}, "only text is trained on"),
        (PAIR | {"rejected_response": "six"}, "as well as 'rejected'"),
    ],
)
def test_a_record_that_is_no_pair_is_refused_by_its_line(tmp_path, record, problem):
    with pytest.raises(InputError, match=rf"pairs\.jsonl, line 2, .*{problem}"):
        task_for(tmp_path, [PAIR, record])


def test_a_long_pair_is_refused_or_counted(tmp_path):
    long_answer = PAIR | {"rejected": turns(("assistant", "a" * 20))}
    long_prompt = PAIR | {"prompt": turns(("user", "?" * 300))}
    records = [PAIR, long_answer, long_prompt]
    assert task_for(tmp_path, records).config.data.seq_len == 384
    with pytest.raises(InputError, match=r"2 of the 3 pairs.*\n?.*line 3\.\nSet data.seq_len=309 "):
        task_for(tmp_path, records, "data.seq_len=14")
    dropped = task_for(tmp_path, records, "data.seq_len=14", "data.too_long=drop")
    assert (len(marked(dropped)), dropped.data_spec.left_out(["train"])) == (1, {"train/too_long": 2})
    cut = task_for(tmp_path, records, "data.seq_len=14", "data.too_long=cut")
    assert marked(cut)[1:] == [("U:2+2?|A:[4#]", "U:2+2?|A:[aaaaaa]")]
    assert cut.data_spec.left_out(["train"]) == {"train/too_long": 1, "train/cut": 1}
    assert cut.fingerprint() != dropped.fingerprint()


def test_the_last_pair_is_held_out_by_default(tmp_path):
    task = task_for(tmp_path, [PAIR, PAIR, PAIR | {"chosen": turns(("assistant", "IV"))}], "data.split=null")
    assert (len(marked(task)), marked(task, "val")) == (2, [("U:2+2?|A:[IV#]", "U:2+2?|A:[five#]")])
    with pytest.raises(InputError, match="too few pairs for a train part"):
        task_for(tmp_path, [PAIR], "data.split=null")


@pytest.mark.parametrize(
    "setting", ["model.z_loss=0.1", "train.tokens=1000", "eval.stride=4", "data.document_mask=true"]
)
def test_a_setting_without_meaning_for_pairs_is_refused(tmp_path, setting):
    with pytest.raises(InputError, match=f"{setting.partition('=')[0]} does not apply to task=dpo"):
        task_for(tmp_path, [PAIR], setting)


def test_preview_shows_a_pair_as_one_sample(tmp_path):
    (sample,) = preview_samples(config_for(tmp_path, [PAIR]), 1, 1)
    spans = [[(span["text"], span["target"]) for span in document] for document in sample["documents"]]
    assert spans == [[("U:2+2?|A:", False), ("4#", True)], [("U:2+2?|A:", False), ("five#", True)]]
    assert (sample["tokens"], sample["targets"], sample["padding"]) == (32, 7, 9)
