"""Reads a preference pair from a record of TRL, LLaMA-Factory or ms-swift.

Each function raises ValueError with the rest of a sentence, before which the caller puts the file and the line.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

from raynpu.data.text.chat.formats import Conversation, conversation_of
from raynpu.data.text.chat.messages import Message, has_nonzero_weight, read_messages
from raynpu.data.text.fields import REJECTED, WEIGHTS, FieldRules, is_empty
from raynpu.data.text.tokenizing.chunks import shared_length

Record = dict[str, Any]

_MESSAGES = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "query", "question")
# With one of these, a record is meant for a chat template even if its answers are strings.
_OF_A_CHAT = (*_MESSAGES, *_QUESTIONS, "system", "history", "tools", "chat_template_kwargs")
# How the two answers were judged, as in `score_chosen` or `rejected-rating`. The order alone is trained on.
_JUDGEMENT = re.compile(r"(chosen|rejected)[_-](\w+_)?(score|rating)|(score|rating|model)[_-](chosen|rejected)")


@dataclass(frozen=True)
class TextPair:
    """A prompt and two continuations of it, to which no chat template applies."""

    prompt: str
    chosen: str
    rejected: str


@dataclass(frozen=True)
class ChatPair:
    """Two conversations whose first `prompt_length` messages are the same."""

    chosen: Conversation
    rejected: Conversation
    prompt_length: int


def is_plain_text(record: Record, rules: FieldRules) -> bool:
    """Returns whether a record has TRL's standard form: `chosen`, `rejected` and perhaps `prompt`, all strings."""
    fields = rules.kept(record)
    texts = [fields.get("prompt", ""), fields.get("chosen"), fields.get("rejected")]
    return all(isinstance(text, str) for text in texts) and all(is_empty(fields.get(name)) for name in _OF_A_CHAT)


def text_pair_of(record: Record, rules: FieldRules) -> TextPair:
    """Reads a record of plain strings. Without a `prompt`, that is the start which the two texts share."""
    fields = _pair_fields(record, rules)
    if not is_plain_text(fields, rules):
        raise ValueError("is a conversation, and these pairs are read as plain text. Set data.format=chat.")
    chosen = fields.pop("chosen")
    rejected = fields.pop("rejected")
    prompt = fields.pop("prompt", None)
    rules.refuse(rules.unknown(fields))
    if prompt is not None:
        return TextPair(prompt, chosen, rejected)
    # As in TRL, each answer keeps a character at least, and the space before it.
    length = max(min(shared_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1), 0)
    prompt = chosen[:length].removesuffix(" ")
    return TextPair(prompt, chosen[len(prompt) :], rejected[len(prompt) :])


def chat_pair_of(record: Record, rules: FieldRules) -> ChatPair:
    """Reads a record as two conversations. Their prompt is the messages that they share."""
    fields = _pair_fields(record, rules)
    if "question" in fields and not fields.keys() & {"instruction", "query", "prompt", *_MESSAGES}:
        fields["instruction"] = fields.pop("question")
    name = next(name for name in REJECTED if name in fields)
    worse = fields.pop(name)
    rules.refuse([other for other in REJECTED if not is_empty(fields.get(other))], problem=f"as well as {name!r}")
    fields = {key: value for key, value in fields.items() if key not in REJECTED}
    if name == "rejected":
        better = fields.pop("chosen")
        # UltraFeedback repeats the chosen conversation as `messages`.
        prompt = {key: value for key, value in fields.items() if key not in _MESSAGES or value != better}
        chosen = conversation_of(prompt | {"chosen": _as_messages(better)}, rules)
        rejected = conversation_of(prompt | {"chosen": _as_messages(worse)}, rules)
    elif name == "rejected_messages":
        chosen = conversation_of(fields, rules)
        rejected = conversation_of(fields | {"messages": worse}, rules)
    else:
        chosen = conversation_of(fields, rules)
        rejected = _with_other_answer(chosen, read_messages(_as_messages(worse), name, rules))
    return ChatPair(chosen, rejected, _prompt_length(chosen.messages, rejected.messages))


def _pair_fields(record: Record, rules: FieldRules) -> Record:
    """Returns the record's fields without the judge's scores. Refuses a record that lacks one of the two answers."""
    fields = {name: value for name, value in rules.kept(record).items() if not _JUDGEMENT.fullmatch(name)}
    if not fields.keys() & set(REJECTED):
        known = ", ".join(map(repr, fields))[:200]
        raise ValueError(
            f"has no worse answer in 'rejected', 'rejected_response' or 'rejected_messages'; it has: {known}. "
            "To train on single answers, set task=lm."
        )
    if "rejected" in fields and "chosen" not in fields:
        raise ValueError("has 'rejected' and nothing in 'chosen'.")
    return fields


def _as_messages(answer: object) -> object:
    if isinstance(answer, str):
        return [{"role": "assistant", "content": answer}]
    return [answer] if isinstance(answer, dict) else answer


def _with_other_answer(conversation: Conversation, answer: list[Message]) -> Conversation:
    """Replaces all that follows the user's last message, as ms-swift does."""
    questions = [index for index, message in enumerate(conversation.messages) if message["role"] == "user"]
    if not questions:
        raise ValueError("has no message of the user's for its answers to follow.")
    return replace(conversation, messages=[*conversation.messages[: questions[-1] + 1], *answer])


def _prompt_length(chosen: list[Message], rejected: list[Message]) -> int:
    """Returns the number of messages before the two answers, and refuses conversations that are no such pair."""
    length = 0
    while length < min(len(chosen), len(rejected)) - 1 and _spoken(chosen[length]) == _spoken(rejected[length]):
        length += 1
    for side, messages in (("chosen", chosen), ("rejected", rejected)):
        if not messages or messages[-1]["role"] != "assistant":
            raise ValueError(f"has no {side} answer: that conversation does not end with the assistant's turn.")
        if messages[length]["role"] != "assistant":
            raise ValueError(f"has answers to different prompts: they differ from message {length + 1} on.")
        if not all(map(has_nonzero_weight, messages[length:])):
            raise ValueError(f"has a turn of weight 0 in its {side} answer, and an answer is scored whole.")
    if not length:
        raise ValueError("has no prompt: its two conversations share no first message.")
    return length


def _spoken(message: Message) -> Message:
    return {name: value for name, value in message.items() if name not in WEIGHTS}
