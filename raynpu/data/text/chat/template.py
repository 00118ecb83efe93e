"""Renders a conversation with the tokenizer's chat template, and finds the assistant's turns in its tokens."""

from __future__ import annotations

import json
import re
from datetime import datetime
from functools import cache, cached_property
from typing import Any

import numpy as np
import tokenizers

from raynpu.data.text.chat.formats import Conversation, Message, is_target
from raynpu.data.text.prefixes import shared_length
from raynpu.data.text.tokenizer import Tokenizer
from raynpu.errors import InputError

# Some templates write today's date, which would give a resumed run other data. This one is Llama 3's default.
_TODAY = datetime(2024, 7, 26)
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
# A character for private use, which shows where a template puts a text.
_MARK = "\ue000"
_PROBE_TOOL = {"name": _MARK, "description": _MARK, "parameters": {"type": "object", "properties": {}}}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_QUESTION = {"role": "user", "content": "?"}


class ChatTemplate:
    """Its methods raise ValueError with the rest of a sentence that begins with the conversation's place."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.has_chat_template:
            simple = "" if tokenizer.end_of_text is None else ", or to `simple`"
            raise InputError(
                f"data.tokenizer={tokenizer.name} has no chat template. Name a tokenizer that has one, or set "
                f"data.chat_template to a Jinja file{simple}."
            )
        self._tokenizer = tokenizer
        try:
            self._generation_prompt = self._find_generation_prompt()
            # An earlier turn may end otherwise, with a token that the last one also has inside, as in gpt-oss.
            self.answer_endings, self._turn_endings = self._find_turn_endings()
        except ValueError as error:
            raise InputError(f"A question with its answer {error}") from None

    @property
    def identity(self) -> list[Any]:
        return [self._tokenizer.whole.chat_template, self._tokenizer.whole.special_tokens_map]

    @property
    def stop_tokens(self) -> list[int]:
        """Those that end an assistant's turn."""
        return [ids[0] for ids in self._tokenizer.encode(self.answer_endings) if len(ids) == 1]

    def encode_prompt(self, conversation: Conversation) -> list[int]:
        """What the assistant's next turn follows."""
        self._check_nothing_is_dropped(conversation, self._render(conversation.messages, conversation.tools))
        return self._tokenizer.encode([self._render(conversation.messages, conversation.tools, prompts=True)])[0]

    def decode_reply(self, tokens: list[int]) -> str:
        """Up to the end of the turn, which a template may write in several tokens."""
        text = self._tokenizer.decode(tokens)
        for ending in self.answer_endings:
            text = text.partition(ending)[0]
        return text

    def encode(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, and which of them are targets."""
        turns = [index for index, message in enumerate(conversation.messages) if is_target(message)]
        if not turns:
            raise ValueError("has no target: the assistant says nothing in it.")
        text = self._render(conversation.messages, conversation.tools)
        self._check_nothing_is_dropped(conversation, text)
        encoding = self._exact_backend.encode(text, add_special_tokens=False)
        starts, ends = np.array(encoding.offsets).T
        targets, reached = np.zeros(len(starts), bool), 0
        for turn in turns:
            start = self._turn_start(conversation, turn, text, reached)
            reached = self._turn_end(conversation, turn, text, start)
            # A token may join the prompt's last space to the first word.
            first_word = reached - len(text[start:reached].lstrip())
            targets |= ((starts >= start) | (ends > first_word)) & (starts < reached)
        targets[0] = False
        return np.array(encoding.ids), targets

    def _render(self, messages: list[Message], tools: list[Any] | None = None, prompts: bool = False) -> str:
        whole = self._tokenizer.whole
        try:
            template = _with_fixed_date(whole.get_chat_template(tools=tools))
            text = whole.apply_chat_template(
                messages, tools, chat_template=template, tokenize=False, add_generation_prompt=prompts
            )
        except Exception as error:  # A template raises what its author chose, or whatever its filters do.
            raise ValueError(f"is refused by the chat template: {' '.join(str(error).split())[:300]}") from None
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("holds half of a surrogate pair, which is no character.") from None
        return str(text)

    def _turn_start(self, conversation: Conversation, turn: int, text: str, earliest: int) -> int:
        prompt = self._render(conversation.messages[:turn], conversation.tools, prompts=True) if turn else None
        if prompt is not None and self._generation_prompt and text.startswith(prompt):
            return len(prompt)
        # The template rewrites earlier turns (Qwen3's drops their reasoning), or its prompt opens a block they lack.
        inside = self._place_of(conversation, turn, text)
        if prompt is not None and text.startswith(prompt) and len(prompt) <= inside:
            return len(prompt)
        for length in range(len(self._generation_prompt), 0, -1):
            if (found := text.rfind(self._generation_prompt[:length], earliest, inside)) >= 0:
                return found + length
        return inside

    def _turn_end(self, conversation: Conversation, turn: int, text: str, start: int) -> int:
        through = self._render(conversation.messages[: turn + 1], conversation.tools)
        is_exact = text.startswith(through)
        limit = len(through) if is_exact else self._place_of(conversation, turn + 1, text)
        # A tool call may end with a token of its own, such as Llama 3's <|eom_id|>.
        for endings in (self._turn_endings, self._special_tokens if is_exact else []):
            ends = [found + len(ending) for ending in endings if (found := text.rfind(ending, start, limit)) >= 0]
            if ends:
                return max(ends)
        raise ValueError(f"has a turn, message {turn + 1}, after which the chat template puts no end-of-turn token.")

    def _place_of(self, conversation: Conversation, index: int, text: str) -> int:
        """Where in `text` that message's own words begin."""
        messages = list(conversation.messages)
        message = messages[index] = messages[index] | {"content": _MARK + messages[index]["content"]}
        if calls := message.get("tool_calls"):
            function = calls[0]["function"] | {"name": _MARK}
            message["tool_calls"] = [calls[0] | {"function": function}, *calls[1:]]
        marked = self._render(messages, conversation.tools)
        if marked == text and "</think>" in message["content"]:
            # The mark went with the reasoning that the template drops.
            message["content"] = message["content"].replace("</think>", f"</think>{_MARK}")
            marked = self._render(messages, conversation.tools)
        if marked == text:
            raise ValueError(f"has a {message['role']} message, number {index + 1}, that the chat template leaves out.")
        return shared_length(text, marked)

    def _check_nothing_is_dropped(self, conversation: Conversation, text: str) -> None:
        """Many templates pass over what they do not know."""
        messages = conversation.messages
        if conversation.tools and self._render(messages, [{"type": "function", "function": _PROBE_TOOL}]) == text:
            raise ValueError("has tools, which the chat template leaves out.")
        for index, message in enumerate(messages):
            if message["content"].strip() not in text or message["role"] in ("system", "developer"):
                self._check_is_rendered(conversation, index, "content")
            for field in (name for name in _REASONING if message.get(name) and str(message[name]).strip() not in text):
                # Only that of the last turn needs to be.
                self._check_is_rendered(Conversation(messages[: index + 1], conversation.tools), index, field)
            if calls := message.get("tool_calls"):
                renamed = [*calls[:-1], calls[-1] | {"function": calls[-1]["function"] | {"name": _MARK}}]
                changed = [*messages[:index], message | {"tool_calls": renamed}, *messages[index + 1 :]]
                if self._render(changed, conversation.tools) == text:
                    raise ValueError(f"has a tool call, in message {index + 1}, that the chat template leaves out.")

    def _check_is_rendered(self, conversation: Conversation, index: int, field: str) -> None:
        messages, message = list(conversation.messages), conversation.messages[index]
        messages[index] = message | {field: f"{message[field]}{_MARK}"}
        if self._render(messages, conversation.tools) == self._render(conversation.messages, conversation.tools):
            raise ValueError(
                f"has {field!r} in the {message['role']}'s message, number {index + 1}, which the chat template "
                "leaves out."
            )

    def _find_generation_prompt(self) -> str:
        plain, prompting = self._render([_QUESTION]), self._render([_QUESTION], prompts=True)
        shared = shared_length(plain, prompting)
        # A template may close a conversation with a token that begins as the prompt's first does.
        encoding = self._exact_backend.encode(prompting, add_special_tokens=False)
        is_cut = [start for start, end in encoding.offsets if start < shared < end and shared < len(plain)]
        return prompting[min([shared, *is_cut]) :]

    def _find_turn_endings(self) -> tuple[list[str], list[str]]:
        """What follows an answer at the end of a conversation, and anywhere in it."""
        exchange = [_QUESTION, {"role": "assistant", "content": _MARK}]
        last, earlier = (self._render(messages).partition(_MARK)[2] for messages in (exchange, [*exchange, _QUESTION]))
        if not last.strip():
            raise ValueError(
                "gets no end-of-turn token from the chat template, so the model would never learn to stop."
            )
        added = [token.content for token in self._tokenizer.backend.get_added_tokens_decoder().values()]
        endings = [token for token in added if token.strip() and last.lstrip().startswith(token)]
        if not endings:
            return [last.rstrip()], [last.rstrip()]
        others = [token for token in added if token.strip() and earlier.lstrip().startswith(token)]
        return endings, sorted({*endings, *others})

    @cached_property
    def _special_tokens(self) -> list[str]:
        return [token.content for token in self._tokenizer.backend.get_added_tokens_decoder().values() if token.special]

    @cached_property
    def _exact_backend(self) -> Any:
        """A post-processor may trim spaces off the tokens' offsets."""
        backend = tokenizers.Tokenizer.from_str(self._tokenizer.backend.to_str())
        backend.post_processor = None
        return backend


@cache
def _with_fixed_date(template: str) -> str:
    """transformers lets no function be passed to a template, so each call is replaced by its result."""
    fixed = _DATE_CALL.sub(lambda call: json.dumps(_TODAY.strftime(call[2])), template)
    if re.search(r"strftime_now\s*\(", fixed):
        raise ValueError("it reads the clock in a way that raynpu cannot hold still")
    return fixed
