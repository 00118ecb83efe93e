"""Finds what a chat template leaves out, by putting a marker in each part of a conversation and rendering it."""

import re
from dataclasses import dataclass, replace
from typing import Any

from raynpu.data.text.chat.formats import Conversation
from raynpu.data.text.chat.messages import REASONING, Message

# A private-use character, which shows where a template puts a text.
MARK = "\ue000"
# Plain letters, which no filter of a template escapes or strips.
_MARK = re.compile(r"zqxj(\d+)jxqz", re.IGNORECASE)


@dataclass(frozen=True)
class Part:
    """One part of a conversation: a text, a tool call or a tool."""

    # The index of the part's message, or -1 for a tool.
    index: int
    role: str
    field: str
    # Templates drop an assistant's reasoning from the history on purpose.
    is_reasoning: bool = False

    def __str__(self) -> str:
        if self.index < 0:
            return self.field
        return f"{self.field!r} in the {self.role}'s message, number {self.index + 1}"


class MarkedConversation:
    """A copy of a conversation with a mark in each of its parts."""

    def __init__(self, conversation: Conversation) -> None:
        self._parts: list[Part] = []
        tools = [self._named(tool, Part(-1, "", "tools")) for tool in conversation.tools or []]
        messages = [self._message(index, message) for index, message in enumerate(conversation.messages)]
        self.conversation = replace(conversation, messages=messages, tools=tools or None)

    def missing_from(self, text: str) -> list[Part]:
        """Returns the parts that are not in `text`, which is a rendering of this copy."""
        found = set(_MARK.findall(text))
        return [part for number, part in enumerate(self._parts) if str(number) not in found]

    def _mark(self, part: Part) -> str:
        self._parts.append(part)
        return f"zqxj{len(self._parts) - 1}jxqz"

    def _message(self, index: int, message: Message) -> Message:
        role = message["role"]
        marked = dict(message)
        # Templates split the content at these tags, so each piece between them is a part.
        pieces = re.split(r"(</?think>)", message["content"])
        for place in range(0, len(pieces), 2):
            if pieces[place].strip() or pieces[place + 1 : place + 2] == ["</think>"]:
                is_reasoning = role == "assistant" and place < len(pieces) - 1
                pieces[place] = self._text(pieces[place], Part(index, role, "content", is_reasoning))
        marked["content"] = "".join(pieces)
        for name in (name for name in REASONING if message.get(name)):
            marked[name] = self._text(message[name], Part(index, role, name, role == "assistant"))
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._named(call, Part(index, role, "tool_calls")) for call in calls]
        return marked

    def _text(self, text: str, part: Part) -> str:
        # The mark goes after the first word, since templates look at how a text starts and ends.
        word = re.search(r"\S+", text)
        place = word.end() if word else 0
        return text[:place] + self._mark(part) + text[place:]

    def _named(self, wrapper: dict[str, Any], part: Part) -> dict[str, Any]:
        """Returns a tool or a tool call with a mark in its name and, for a call, in its arguments."""
        function = wrapper["function"] | {"name": wrapper["function"]["name"] + self._mark(part)}
        if isinstance(arguments := function.get("arguments"), dict) and arguments and part.index >= 0:
            function["arguments"] = arguments | {self._mark(part): "?"}
        return wrapper | {"function": function}
