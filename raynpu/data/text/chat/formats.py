"""A record in the `messages`, ShareGPT or Alpaca format, as the conversation that a chat template takes.

Each function raises ValueError with the rest of a sentence that begins with the record's place.
"""

import json
from dataclasses import dataclass
from typing import Any

ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "observation": "tool", "function_call": "assistant"}
_SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
# How the formats of OpenAI, Axolotl and ms-swift keep a turn as context only, with 0 or false.
_SWITCHES = ("weight", "train", "loss")
# A conversation is rendered once for each of the assistant's turns.
_MOST_MESSAGES = 4096

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None


def conversation_of(record: dict[str, Any]) -> Conversation:
    record = _without_nulls(record)
    if record.get("functions"):
        raise ValueError("has 'functions'. List them under 'tools' instead.")
    if media := next((name for name in _MEDIA if record.get(name)), None):
        raise ValueError(f"has {media!r}, and only text is trained on.")
    if "messages" in record or "conversations" in record:
        listed = record.get("messages", record.get("conversations"))
        if not isinstance(listed, list) or not all(isinstance(message, dict) for message in listed):
            raise ValueError("must hold a list of messages, each with a role and a content.")
        if len(listed) > _MOST_MESSAGES:
            raise ValueError(f"has more than {_MOST_MESSAGES:,} messages, the limit for one conversation.")
        messages = [_from_sharegpt(message) if "from" in message else message for message in listed]
    elif "instruction" in record:
        messages = _from_alpaca(record)
    else:
        known = ", ".join(map(repr, record))[:200]
        raise ValueError(f"has no field 'messages', 'conversations' or 'instruction'; it has: {known}.")
    if system := record.get("system"):
        first = {"role": "system", "content": system}
        if not messages or messages[0].get("role") != "system":
            messages = [first, *messages]
        elif messages[0].get("content") != system:
            raise ValueError("has a 'system' that differs from its first message, which is the system's too.")
    tools = _decoded(record.get("tools") or [], "tools")
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError("has 'tools' that are not a list of objects.")
    return Conversation([_checked(message) for message in messages], tools or None)


def is_target(message: Message) -> bool:
    has_text = bool(message["content"].strip() or message.get("tool_calls"))
    return message["role"] == "assistant" and has_text and all(message.get(name, 1) for name in _SWITCHES)


def _from_sharegpt(message: Message) -> Message:
    speaker, value = message["from"], message.get("value")
    others = {name: field for name, field in message.items() if name not in ("from", "value")}
    role = _SHAREGPT_ROLES.get(str(speaker), speaker)
    if speaker != "function_call":
        return others | {"role": role, "content": value}
    calls = _decoded(value, "a function_call")
    return others | {"role": role, "content": "", "tool_calls": calls if isinstance(calls, list) else [calls]}


def _from_alpaca(record: dict[str, Any]) -> list[Message]:
    answer = next((record[name] for name in ("output", "response") if name in record), None)
    if answer is None:
        raise ValueError("has an 'instruction' and no 'output', so it has no target.")
    history = record.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError("has a 'history' that is not a list of [question, answer] pairs.")
    parts = [_text(record.get(name, ""), name) for name in ("instruction", "input", "context")]
    turns = [*history, ["\n\n".join(part for part in parts if part.strip()), _text(answer, "output")]]
    return [
        {"role": role, "content": text}
        for pair in turns
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _checked(message: Message) -> Message:
    role = message.get("role")
    if role not in ROLES:
        raise ValueError(f"has the unknown role {role!r}. The roles are {', '.join(ROLES)}.")
    for name in _SWITCHES:
        if message.get(name, 1) not in (0, 1):
            raise ValueError(f"has a turn with {message[name]!r} in {name!r}, which must be 0 or 1.")
    if "function_call" in message:
        raise ValueError("has a 'function_call'. List it under 'tool_calls' instead.")
    checked = {name: value for name, value in message.items() if name != "tool_calls"}
    if calls := _decoded(message.get("tool_calls") or [], "tool_calls"):
        checked["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    content = message.get("content")
    return checked | {"content": "" if content is None and calls else _text(content, "content")}


def _tool_call(call: Any) -> dict[str, Any]:
    """Templates expect the arguments as an object, and OpenAI's format has them as a string of JSON."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("has a tool call without a name.")
    # Llama 3 writes them as `parameters`.
    arguments = _decoded(function.get("arguments") or function.get("parameters") or {}, "a tool call's arguments")
    function = {name: value for name, value in function.items() if name != "parameters"}
    outer = call if "function" in call else {}
    return {"type": "function", **outer, "function": function | {"arguments": arguments}}


def _text(content: Any, field: str) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        if not all(
            isinstance(part.get("text"), str) and str(part.get("type", "text")).endswith("text") for part in content
        ):
            raise ValueError(f"has a part in {field!r} that is not text.")
        return "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"has {'nothing' if content is None else type(content).__name__} in {field!r}, not text.")
    return content


def _decoded(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(f"has text that is not valid JSON in {what}.") from None


def _without_nulls(record: dict[str, Any]) -> dict[str, Any]:
    """Files that were saved from a table give every record and message each field that any of them has."""
    kept = {name: value for name, value in record.items() if value is not None}
    for name in ("messages", "conversations"):
        if isinstance(kept.get(name), list):
            kept[name] = [
                {key: value for key, value in message.items() if value is not None}
                if isinstance(message, dict)
                else message
                for message in kept[name]
            ]
    return kept
