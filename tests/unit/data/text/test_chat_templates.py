"""Templates that end no turn, or take no tools as transformers gives them. The real ones are read from TRL."""

import json
import re
from itertools import groupby

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from raynpu.data.text.chat.formats import conversation_of
from raynpu.data.text.chat.targets import encode_conversation
from raynpu.data.text.chat.template import ChatTemplate
from raynpu.data.text.tokenizing.tokenizer import Tokenizer, load_tokenizer
from raynpu.models.causal_lm.hf.export import add_tokenizer
from tests.support.lm.chats import PLAIN, sequences_of, turns
from tests.support.runs import ROOT

TOOL = {"type": "function", "function": {"name": "rain", "description": "Whether it rains."}}
ARGUMENTS = {"city": "北京"}
AS_TEXT = json.dumps(ARGUMENTS, ensure_ascii=False)
CALL = ("tool_call", json.dumps({"name": "rain", "arguments": ARGUMENTS}))
RESULT = ("tool_response", "wet")
ONE_CALL = {"tools": [TOOL], "messages": turns(("user", "Q"), CALL, RESULT, ("assistant", "Yes"))}
STEPS = {
    "messages": turns(
        ("user", "Q"), CALL, CALL, RESULT, RESULT, CALL, RESULT, ("assistant", "Yes"), ("user", "Q"), CALL
    )
}
# As DeepSeek's later ones: it knows no `tools`, and joins the arguments to a text.
JOINING = PLAIN.partition("{% endfor %}")[2].replace(
    "call.function | tojson", "call.function.name + call.function.arguments"
)


def published(name):
    path = ROOT / f".venv/peers/trl/chat_templates/{name}.jinja"
    if not path.exists():
        pytest.skip("TRL is not installed in .venv/peers")
    text = path.read_text()
    backend = load_tokenizer("bytes").backend
    backend.add_tokens(re.findall(r"<[|\uff5c][^<>\s]+[|\uff5c]>", text))
    whole = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", chat_template=text)
    return ChatTemplate(Tokenizer(name, whole.backend_tokenizer, whole=whole))


def prompts_and_targets(template, record):
    """Each run of targets, with all the text before it."""
    decode = template.tokenizer.as_hf_tokenizer.decode
    found = []
    for tokens, marks in encode_conversation(template, conversation_of(record)):
        for is_target, run in groupby(range(len(tokens)), marks.__getitem__):
            places = list(run)
            if is_target:
                found.append((decode(tokens[: places[0]]), decode(tokens[places])))
    return found


def served_prompts(template, record):
    """What transformers gives the model before each of the assistant's turns."""
    conversation = conversation_of(record)
    render = template.tokenizer.as_hf_tokenizer.apply_chat_template
    return [
        render(conversation.messages[:index], conversation.tools, tokenize=False, add_generation_prompt=True)
        for index, message in enumerate(conversation.messages)
        if message["role"] == "assistant"
    ]


def test_a_turn_that_the_template_leaves_open_ends_with_the_next_role(task_of):
    template = PLAIN.replace("{{ '#' if m.role == 'assistant' else '|' }}", "")
    calls = json.dumps({"name": "rain", "arguments": {}})
    record = {"messages": turns(("user", "1"), ("tool_call", calls), ("tool", "2"), ("assistant", "3"))}
    assert sequences_of(task_of([record], template=template)) == [f"U:1A:[{calls}T:]2A:[3U:]"]


def test_a_template_without_tools_gets_them_and_so_does_the_export(task_of, tmp_path):
    record = json.loads(json.dumps(ONE_CALL).replace("\\\\u5317\\\\u4eac", "Rome")) | {"system": "Hi"}
    task = task_of([record], template=JOINING)
    expected = (
        f'S:Hi\n\n## Tools\nYou may call these tools:\n{json.dumps(TOOL)}|U:Q|A:[rain{{"city": "Rome"}}#]T:wet|A:[Yes#]'
    )
    assert sequences_of(task) == [expected]
    add_tokenizer(tmp_path, task.tokenizer, is_chat=True)
    conversation = conversation_of(record)
    served = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(conversation.messages, [TOOL], tokenize=False)
    assert served == expected.replace("[", "").replace("]", "")


@pytest.mark.parametrize("record", [ONE_CALL, STEPS], ids=["one call", "steps"])
def test_glm_4_5(record):
    template = published("glm4moe")
    call = "\n<tool_call>rain\n<arg_key>city</arg_key>\n<arg_value>北京</arg_value>\n</tool_call>"
    once = f"{call}<|observation|>"
    expected = [once, "\nYes<|user|>"] if record is ONE_CALL else [call + once, once, "\nYes<|user|>", once]
    prompts, targets = zip(*prompts_and_targets(template, record), strict=True)
    assert list(targets) == [f"\n<think></think>{turn}" for turn in expected]
    assert list(prompts) == served_prompts(template, record)
    assert set(template.stop_tokens) == set(
        map(template.tokenizer.backend.token_to_id, ["<|user|>", "<|observation|>"])
    )


@pytest.mark.parametrize("record", [ONE_CALL, STEPS], ids=["one call", "steps"])
@pytest.mark.parametrize("name", ["deepseekv3_v3", "deepseekv3_v4"], ids=["first", "0324"])
def test_deepseek_v3(name, record):
    def token(words):
        return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"

    def calls(count):
        one = f"{token('tool call begin')}function{token('tool sep')}rain\n```json\n{AS_TEXT}\n```"
        one += token("tool call end")
        return token("tool calls begin") + "\n".join([one] * count) + token("tool calls end")

    template = published(name)
    expected = [calls(1), "Yes"] if record is ONE_CALL else [calls(2), calls(1), "Yes", calls(1)]
    prompts, targets = zip(*prompts_and_targets(template, record), strict=True)
    assert list(targets) == [turn + token("end of sentence") for turn in expected]
    assert list(prompts) == served_prompts(template, record)
    assert ("Whether it rains." in prompts[0]) == (record is ONE_CALL)


def test_calls_that_the_template_would_end_early_are_refused():
    with pytest.raises(ValueError, match="between which the chat template ends the turn"):
        prompts_and_targets(published("deepseekv3_v3"), {"messages": turns(("user", "Q"), CALL, CALL, CALL)})
