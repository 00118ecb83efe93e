"""Each part of a record is trained on as its author meant, or is harmless, or is refused with a remedy that works."""

import json

import pyarrow
import pytest
from pyarrow import parquet

from raynpu import InputError
from raynpu.data.text.chat import encoding, targets
from raynpu.data.text.chat.formats import conversation_of
from raynpu.data.text.chat.template import ChatTemplate
from raynpu.data.text.tokenizing import chunks
from raynpu.data.text.tokenizing.tokenizer import Tokenizer
from tests.support.lm.chats import CHAT, EXCHANGE, PLAIN, answering, asking, remedy_in, sequences_of, turns
from tests.support.lm.tiny import TEXT, bpe

ANSWER = "m.content.split('</think>')[-1].lstrip()"
# As DeepSeek-R1's: it cuts the reasoning of every turn. Later releases open the reasoning in the prompt.
CUTTING = PLAIN.replace("m.content", ANSWER)
OPENING = CUTTING.replace("%}A:{%", "%}A:{{ '<think>\\n' }}{%")
# As DeepSeek-V3.1's: the model reasons only when it is asked to.
SWITCHED = CUTTING.replace("%}A:{%", "%}A:{{ '<think>' if thinking else '</think>' }}{%")
# As Qwen3's: it keeps the reasoning of the turns since the last question, from a field or from the content.
FORGETTING = PLAIN.replace(
    "{{ m.content }}",
    "{% set r = m.reasoning_content or ('</think>' in m.content and m.content.split('</think>')[0][7:].strip()) %}"
    "{% if r and 'user' not in messages[loop.index:] | map(attribute='role') %}<think>{{ r }}</think>{% endif %}"
    f"{{{{ {ANSWER} }}}}",
)
# As gpt-oss's: it has a field of its own, and no tags.
CHANNELLED = PLAIN.replace(
    "{{ m.content }}", "{% if m.thinking and loop.last %}({{ m.thinking }}){% endif %}{{ m.content }}"
)
TWO_ROLES = PLAIN.replace("m.role[0] | upper", "'U' if m.role == 'user' else 'A'").replace(
    "== 'assistant'", "!= 'user'"
)
SHAREGPT = [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "4"}]


@pytest.fixture
def trained(task_of):
    return lambda record, *layers, **options: sequences_of(task_of([record], *layers, **options))


@pytest.mark.parametrize(
    "record",
    [
        CHAT | {"id": 7, "source": "quiz", "metadata": {"a": 1}, "createdAt": "2024", "images": [], "rejected": None},
        CHAT
        | {
            "label": True,
            "weight": 1.0,
            "prompt": "2+2?",
            "prompt_id": "x",
            "parallel_tool_calls": False,
            "system": "",
        },
        {"messages": json.dumps(EXCHANGE)},
        {"conversation": [json.dumps(message) for message in EXCHANGE]},
        {"conversations": [SHAREGPT[0] | {"weight": 0}, SHAREGPT[1] | {"weight": 1}], "kto_tag": True},
        {"instruction": "2+2?", "input": float("nan"), "output": "4", "text": "### Task\n2+2?\n### Response\n4"},
        {"query": "2+2?", "response": "4", "history": []},
        {"prompt": "2+2?", "completion": "4"},
        {"prompt": EXCHANGE[:1], "completion": EXCHANGE[1:]},
        answering(content=[{"type": "text", "text": "4", "image": None}], refusal=None, annotations=[], loss_scale=1),
        asking(content=[{"type": "input_text", "text": "2+"}, {"type": "text", "value": "2?"}]),
    ],
)
def test_the_same_conversation_gives_the_same_tokens_whichever_tool_saved_it(trained, record):
    assert trained(record) == ["U:2+2?|A:[4#]"]


SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOL = {"name": "add", "description": "Adds.", "parameters": SCHEMA}
WRAPPED = {"type": "function", "function": TOOL}
CALL = {"name": "add", "arguments": {"a": 2}}
OPENAI_CALL = {"id": "c1", "type": "function", "function": CALL | {"arguments": '{"a": 2}'}}


def with_call(calling, result=None):
    return [EXCHANGE[0], calling, result or {"role": "tool", "content": "4", "tool_call_id": "c1"}, EXCHANGE[1]]


OPENAI = {"tools": [WRAPPED], "messages": with_call({"role": "assistant", "tool_calls": [OPENAI_CALL]})}
TOOL_RECORDS = {
    "openai": OPENAI,
    "sorted": OPENAI | {"tools": [{"function": dict(sorted(TOOL.items())), "type": "function"}]},
    "responses": OPENAI | {"tools": [{"type": "function"} | TOOL]},
    "anthropic": OPENAI | {"tools": [{"name": "add", "description": "Adds.", "input_schema": SCHEMA}]},
    "functions": {
        "functions": [TOOL],
        "messages": with_call(
            {"role": "assistant", "function_call": OPENAI_CALL["function"]},
            {"role": "function", "name": "add", "content": "4"},
        ),
    },
    "llama-factory": {
        "tools": json.dumps([TOOL]),
        "conversations": [
            SHAREGPT[0],
            {"from": "function_call", "value": json.dumps(CALL, sort_keys=True)},
            {"from": "observation", "value": "4"},
            SHAREGPT[1],
        ],
    },
    "ms-swift": {
        "tools": [json.dumps(WRAPPED)],
        "messages": with_call(
            {"role": "tool_call", "content": json.dumps(CALL)}, {"role": "tool_response", "content": "4"}
        ),
    },
    "langchain": OPENAI
    | {"messages": with_call({"role": "assistant", "tool_calls": [{"name": "add", "args": {"a": 2}, "id": "c1"}]})},
}
WITH_TOOLS = f"T:{json.dumps(WRAPPED)}|U:2+2?|A:[{json.dumps(CALL)}#]T:4|A:[4#]"


@pytest.mark.parametrize("name", TOOL_RECORDS)
def test_tools_give_the_prompt_that_a_server_gives(trained, name):
    assert trained(TOOL_RECORDS[name]) == [WITH_TOOLS]


def test_a_table_adds_nothing_to_tools_and_calls(task_of, tmp_path):
    own = {"tools": [WRAPPED], "messages": with_call({"role": "assistant", "tool_calls": [{"function": CALL}]})}
    other = json.loads(json.dumps(own).replace('"a"', '"b"'))
    table = pyarrow.Table.from_pylist([own, other])
    parquet.write_table(table, tmp_path / "table.parquet")
    assert table.to_pylist()[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"a": 2, "b": None}
    for saved in (str(tmp_path / "table.parquet"), table.to_pylist()):
        assert sequences_of(task_of(saved))[0] == WITH_TOOLS


def test_calls_in_a_row_are_one_turn_as_in_ms_swift(trained):
    calls = turns(("assistant", "Wait."), *[("tool_call", json.dumps(CALL))] * 2)
    assert trained({"messages": [EXCHANGE[0], *calls]}) == [f"U:2+2?|A:[Wait.{2 * json.dumps(CALL)}#]"]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [*EXCHANGE, EXCHANGE[0]], "completion": EXCHANGE[1:]},
        *({"messages": answering(**{name: 0})["messages"] + EXCHANGE} for name in ("loss_scale", "loss_weight")),
        {"messages": answering(weight="0")["messages"] + answering(train="True")["messages"], "label": "true"},
    ],
)
def test_a_turn_that_is_context_is_no_target(trained, record):
    assert trained(record) == ["U:2+2?|A:4#U:2+2?|A:[4#]"]


@pytest.mark.parametrize(
    ("record", "field"),
    [
        (CHAT | {"label": False}, "label"),
        (CHAT | {"label": 0}, "label"),
        ({"instruction": "2+2?", "output": "4", "kto_tag": False}, "kto_tag"),
        ({"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": SHAREGPT[1] | {"value": "5"}}, "rejected"),
        ({"instruction": "2+2?", "chosen": "4", "rejected": "5"}, "rejected"),
        ({"prompt": "2+2?", "chosen": EXCHANGE, "rejected": answering(content="5")["messages"]}, "rejected"),
        (CHAT | {"rejected_response": "5"}, "rejected_response"),
        (CHAT | {"weight": 0}, "weight"),
        (CHAT | {"is_correct": False, "reward": -1.5}, "is_correct', 'reward"),
        (CHAT | {"history": [["1+1?", "2"]]}, "history"),
        (CHAT | {"my notes": "Be careful."}, "my notes"),
        (CHAT | {"audios": ["a.wav"]}, "audios"),
        (CHAT | {"image_path": "a.png"}, "image_path"),
        (CHAT | {"chat_template_kwargs": {"enable_thinking": False}}, "enable_thinking"),
        ({"instruction": "2+2?", "output": "4", "response": "four"}, "response"),
        ({"instruction": "2+2?", "output": "4", "reasoning": "Count."}, "reasoning"),
        (asking(name="Ann"), "name"),
        (asking(images=["a.png"]), "images"),
        (asking(train=True), "train"),
        (answering(loss_scale=2.0), "loss_scale"),
        (answering(refusal="No."), "refusal"),
        (answering(thinking="Count."), "thinking"),
        (answering(content=[{"type": "text", "text": "4", "train": False}]), "train"),
        (answering(content=[{"type": "thinking", "thinking": "Count."}, {"text": "4"}]), "reasoning_content"),
    ],
)
def test_a_field_that_would_not_be_honoured_is_refused_and_can_be_ignored(task_of, record, field):
    with pytest.raises(InputError, match=rf"chats\.jsonl, line 2, has .*'{field}'") as error:
        task_of([CHAT, record])
    assert sequences_of(task_of([record], remedy_in(error))) == ["U:2+2?|A:[4#]"]


def test_bad_answers_can_be_skipped_and_counted_but_an_unknown_field_cannot(task_of):
    records = [CHAT | {"label": True}, answering(content="5") | {"label": False}]
    task = task_of(records, "data.skip_bad_records=true")
    assert sequences_of(task) == ["U:2+2?|A:[4#]"]
    assert task.data_spec.left_out(["train", "val"]) == {"train/bad_records": 1, "val/bad_records": 1}
    with pytest.raises(InputError, match="'score'"):
        task_of([CHAT, CHAT | {"score": 0.1}], "data.skip_bad_records=true")


def test_what_the_template_writes_is_used(trained):
    template = PLAIN.replace("{{ m.content }}", "{{ m.name }}{{ m.content }}{{ style if loop.first }}")
    record = asking(name="Ann ") | {"chat_template_kwargs": {"style": " Briefly."}}
    assert trained(record, template=template) == ["U:Ann 2+2? Briefly.|A:[4#]"]


@pytest.mark.parametrize(
    ("record", "template", "said"),
    [
        ({"instruction": None, "input": "2+2?", "output": "4"}, PLAIN, "nothing in 'instruction'"),
        ({"instruction": " ", "output": "4"}, PLAIN, "nothing in 'instruction'"),
        ({"instruction": "2+2?", "output": None}, PLAIN, "nothing in 'output'"),
        ({"instruction": "2+2?", "output": 4}, PLAIN, "int in 'output'"),
        ({"instruction": "2+2?", "output": "4", "history": [["1+1?", None]]}, PLAIN, "nothing in 'history'"),
        ({"conversations": [{"from": "human"}, SHAREGPT[1]]}, PLAIN, "nothing in 'value'"),
        ({"messages": None}, PLAIN, "nothing in 'messages'"),
        (CHAT | {"system": 3}, PLAIN, "int in 'system'"),
        (CHAT | {"tools": [{"description": "Adds."}]}, PLAIN, "without a name in 'tools'"),
        (CHAT | {"tools": [TOOL, TOOL]}, PLAIN.replace("tools or []", "(tools or [])[:1]"), "tools, which the chat"),
        (answering(tool_calls=[CALL, CALL]), PLAIN.replace("m.tool_calls or []", "(m.tool_calls or [])[-1:]"), "calls"),
        (answering(tool_calls=[CALL]), PLAIN.replace("call.function", "call.function.name"), "'tool_calls' in"),
        (CHAT | {"system": "Be brief."}, TWO_ROLES, "writes as the assistant's"),
        (OPENAI, PLAIN.replace("in messages", "in messages if m.role != 'tool'"), "tool's message, number 3"),
        (asking(content="Is </think> a tag?"), CUTTING, "user's message, number 1"),
    ],
)
def test_a_record_that_is_broken_or_loses_a_part_is_refused(task_of, record, template, said):
    with pytest.raises(InputError, match=rf"chats\.jsonl, line 2, .*{said}"):
        task_of([CHAT, record], template=template)


@pytest.mark.parametrize("last", [("user", "Sure?"), ("tool", "4"), ("assistant", "")])
def test_a_last_turn_that_is_never_trained_is_refused_or_counted(task_of, last):
    records = [CHAT, {"messages": EXCHANGE + turns(last)}]
    with pytest.raises(InputError, match="line 2, ends with") as error:
        task_of(records)
    assert task_of(records, remedy_in(error)).data_spec.left_out(["train"]) == {"train/unanswered": 1}


def reasoning(style):
    """Two exchanges, with the reasoning in the content or in a field of that name."""
    answers = [
        {"content": f"<think>\n{thought}\n</think>\n\n{answer}"}
        if style == "inline"
        else {style: thought, "content": answer}
        for thought, answer in ("aB", "cD")
    ]
    first, second = ({"role": "assistant"} | answer for answer in answers)
    return {"messages": [*turns(("user", "1")), first, *turns(("user", "2")), second]}


@pytest.mark.parametrize("style", ["inline", "reasoning_content", "thinking"])
@pytest.mark.parametrize(
    ("template", "turn"),
    [
        (CUTTING, "[<think>\n{}\n</think>\n\n{}#]"),
        (OPENING, "<think>\n[{}\n</think>\n\n{}#]"),
        (SWITCHED, "<think>[\n{}\n</think>\n\n{}#]"),
        (FORGETTING, "[<think>{}</think>{}#]"),
        (CHANNELLED, "[({}){}#]"),
    ],
    ids=["cutting", "opening", "switched", "forgetting", "channelled"],
)
def test_each_turn_is_trained_with_its_reasoning_after_the_history_that_serving_gives(trained, template, turn, style):
    expected = ["U:1|A:" + turn.format("a", "B"), "U:1|A:B#U:2|A:" + turn.format("c", "D")]
    assert trained(reasoning(style), template=template) == sorted(expected)


def test_turns_whose_reasoning_stays_share_a_sequence(trained):
    messages = turns(
        ("user", "1"), ("assistant", "<think>a</think>B"), ("tool", "2"), ("assistant", "<think>c</think>D")
    )
    assert trained({"messages": messages + EXCHANGE}, template=FORGETTING) == [
        "U:1|A:B#T:2|A:D#U:2+2?|A:[4#]",
        "U:1|A:[<think>a</think>B#]T:2|A:[<think>c</think>D#]",
    ]


def test_a_call_is_trained_through_its_end_where_its_reasoning_ends_as_a_turn_does():
    template = (
        "{% for m in messages %}{% if m.thinking and (loop.last or messages[-1].role != 'assistant') %}"
        "<s>assistant ({{ m.thinking }})</s>{% endif %}<s>{{ m.role }} {{ m.content }}"
        "{{ m.tool_calls[0].function | tojson ~ '<pad>' if m.tool_calls else '</s>' }}{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant{% endif %}"
    )
    backend = bpe()
    messages = with_call({"role": "assistant", "thinking": "a", "tool_calls": [CALL]})
    messages[-1] = messages[-1] | {"thinking": "b"}
    ((tokens, is_target),) = targets.encode_conversation(
        ChatTemplate(Tokenizer("own", backend).with_chat_template(template)), conversation_of({"messages": messages})
    )
    assert backend.decode(tokens[is_target], skip_special_tokens=False) == (
        f" (a)</s><s>assistant {json.dumps(CALL)}<pad> (b)</s><s>assistant 4</s>"
    )


def test_the_turns_of_one_conversation_are_held_out_together(task_of):
    task = task_of([CHAT, reasoning("inline")], "data.val=null", template=CUTTING)
    assert (len(sequences_of(task)), len(sequences_of(task, "val"))) == (1, 2)


def test_a_prompt_may_lose_earlier_reasoning_and_nothing_else(task_of):
    template = ChatTemplate(task_of([CHAT], template=CUTTING).tokenizer)
    history = reasoning("inline")["messages"][:3]
    assert bytes(template.encode_prompt(conversation_of({"messages": history}))) == b"U:1|A:B#U:2|A:"
    with pytest.raises(ValueError, match="leaves out"):
        template.encode_prompt(conversation_of({"messages": turns(("user", "a</think>b"))}))


def test_a_huge_conversation_is_refused_before_it_is_rendered(task_of, monkeypatch):
    monkeypatch.setattr(encoding, "encode_conversation", lambda *_: pytest.fail("It was rendered."))
    with pytest.raises(InputError, match=r"line 1, has 10,000,0\d\d characters"):
        task_of([answering(content="x" * 10**7)])


def test_a_long_conversation_has_the_same_tokens_and_targets_in_chunks(monkeypatch):
    template = ChatTemplate(Tokenizer("own", bpe()).with_chat_template(PLAIN))
    conversation = conversation_of({"messages": turns(("user", TEXT), ("assistant", TEXT)) * 2})
    (whole,) = targets.encode_conversation(template, conversation)
    monkeypatch.setattr(chunks, "BLOCK_CHARACTERS", 3000)
    (chunked,) = targets.encode_conversation(template, conversation)
    assert [part.tolist() for part in chunked] == [part.tolist() for part in whole]
