"""Completes a chat template that does not take tools and their calls as transformers gives them, such as DeepSeek-V3's.

Each piece of Jinja here goes before the template, and changes nothing in a conversation without tools.
"""

import re
from contextlib import suppress

from raynpu.data.text.chat.marks import MARK
from raynpu.data.text.tokenizing.tokenizer import Tokenizer

QUESTION = {"role": "user", "content": "?"}
PROBE_CALL = {"type": "function", "id": "call00001", "function": {"name": MARK, "arguments": {"a": "b"}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}

_LIST_TOOLS = """\
{%- if tools %}
    {%- set listed = '## Tools\\nYou may call these tools:\\n' ~ (tools | map('tojson') | join('\\n')) %}
    {%- if messages[0].role == 'system' %}
        {%- set messages = [{'role': 'system', 'content': messages[0].content ~ '\\n\\n' ~ listed}] + messages[1:] %}
    {%- else %}
        {%- set messages = [{'role': 'system', 'content': listed}] + messages %}
    {%- endif %}
{%- endif %}
{{- '' }}"""
_ARGUMENTS_AS_TEXT = """\
{%- set as_text = namespace(messages=[], calls=[]) %}
{%- for message in messages %}
    {%- set as_text.calls = [] %}
    {%- for call in message.tool_calls or [] %}
        {%- set given = call.function.arguments %}
        {%- set function = dict(call.function, arguments=given if given is string else given | tojson) %}
        {%- set as_text.calls = as_text.calls + [dict(call, function=function)] %}
    {%- endfor %}
    {%- set changed = dict(message, tool_calls=as_text.calls) if as_text.calls else message %}
    {%- set as_text.messages = as_text.messages + [changed] %}
{%- endfor %}
{%- set messages = as_text.messages %}
{{- '' }}"""
# transformers removes a content of null before the template sees it.
_NULL_CONTENT = """\
{%- set with_null = namespace(messages=[]) %}
{%- for message in messages %}
    {%- set is_bare = message.tool_calls and not message.content %}
    {%- set with_null.messages = with_null.messages + [dict(message, content=none) if is_bare else message] %}
{%- endfor %}
{%- set messages = with_null.messages %}
{{- '' }}"""


def fitted_for_tools(tokenizer: Tokenizer) -> Tokenizer:
    """Returns the tokenizer with what its template lacks to write tools and calls. Most templates lack nothing.

    The template itself is changed, so that an export prompts the model as it was trained.
    """
    template = getattr(tokenizer.whole, "chat_template", None)
    if not isinstance(template, str) or "tool_calls" not in template:
        return tokenizer
    choices = ("", _NULL_CONTENT, _ARGUMENTS_AS_TEXT, _ARGUMENTS_AS_TEXT + _NULL_CONTENT)
    added = next((choice for choice in choices if _writes_a_call(tokenizer, choice + template)), "")
    if not re.search(r"\btools\b", template):
        added = _LIST_TOOLS + added
    return tokenizer.with_chat_template(added + template) if added else tokenizer


def takes_arguments_as_text(tokenizer: Tokenizer) -> bool:
    """Returns whether `fitted_for_tools` has had to convert the arguments for this tokenizer's template."""
    return _ARGUMENTS_AS_TEXT in str(tokenizer.as_hf_tokenizer.chat_template)


def _writes_a_call(tokenizer: Tokenizer, template: str) -> bool:
    # A template raises what its author chose, or whatever its filters do.
    with suppress(Exception):
        text = tokenizer.as_hf_tokenizer.apply_chat_template(
            [QUESTION, CALLING], chat_template=template, tokenize=False
        )
        return MARK in text
    return False
