"""Checks a merged tree against the schema, and says what is wrong in the user's own keys."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from raynpu.config.kinds import fields_of
from raynpu.config.layers import Draft, flatten, merge, nest
from raynpu.config.schema import Config
from raynpu.errors import InputError
from raynpu.redaction import redact

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

_MOST_PROBLEMS = 8


def validate(draft: Draft, model: Any = dict[str, Any], data: Any = dict[str, Any]) -> Config:
    """Returns the checked config, or raises InputError. `model` and `data` are the types of those two sections."""
    schema = Config[model, data]
    try:
        return _reject_booleans_as_numbers(schema.model_validate(draft.tree), draft)
    except ValidationError as error:
        problems = [(_key_of(problem, draft.tree), problem) for problem in error.errors()]
    # An override that reads as a number may be meant as text.
    texts = {key: draft.typed[key] for key, problem in problems if _wants_text(problem) and key in draft.typed}
    if texts:
        return validate(Draft(merge(draft.tree, nest(texts))), model, data)
    keys = {key for key, _ in fields_of(schema)}
    lines = [_describe(key, [p for k, p in problems if k == key], keys) for key in dict(problems)]
    raise InputError(redact("\n".join(lines[:_MOST_PROBLEMS])))


def nearest(name: str, choices: Iterable[str]) -> str:
    """Returns a "Did you mean" sentence with the closest choice, or an empty string."""
    matches = difflib.get_close_matches(name, sorted(choices), n=1, cutoff=0.6)
    return f" Did you mean {matches[0]}?" if matches else ""


def _reject_booleans_as_numbers(config: Config, draft: Draft) -> Config:
    """Refuses a boolean for a numeric key, since pydantic would read `steps: true` as 1."""
    checked = dict(flatten(config.plain()))
    for key, value in flatten(draft.tree):
        if isinstance(value, bool) and type(checked.get(key)) in (int, float):
            raise InputError(f"{key} should be a number; it is {str(value).lower()}.")
    return config


def _wants_text(problem: ErrorDetails) -> bool:
    return bool(problem["type"] == "string_type")


def _key_of(problem: ErrorDetails, tree: Any) -> str:
    """Returns a problem's dotted key, without the names that pydantic adds for the members of a union."""
    parts = []
    for part in problem["loc"]:
        entries = dict(enumerate(tree)) if isinstance(tree, list) else tree
        if isinstance(entries, dict) and part in entries:
            tree = entries[part]
            parts.append(str(part))
        elif isinstance(tree, dict) and (not parts or (part == problem["loc"][-1] and _is_left_out(problem))):
            parts.append(str(part))
    return ".".join(parts)


def _is_left_out(problem: ErrorDetails) -> bool:
    return bool(problem["type"] == "missing" or not isinstance(problem["input"], dict))


def _describe(key: str, problems: list[ErrorDetails], keys: set[str]) -> str:
    first = problems[0]
    if first["type"] == "extra_forbidden":
        return _unknown(key, first["input"], keys)
    if first["type"] == "missing":
        return f"{key} is missing."
    if first["type"] == "union_tag_invalid":
        return f"{key}.name: {first['ctx']['tag']!r} is not one of {first['ctx']['expected_tags']}."
    reason = ", or ".join(dict.fromkeys(map(_reason, problems)))
    if isinstance(first["input"], dict) and first["type"] == "value_error":
        return f"{reason}."
    hint = " Put it in quotes." if _wants_text(first) and not isinstance(first["input"], list | dict | None) else ""
    return f"{key} {reason}; it is {repr(first['input'])[:80]}.{hint}"


def _reason(problem: ErrorDetails) -> str:
    if problem["type"] in ("model_type", "model_attributes_type", "dict_type"):
        return "should hold `key: value` lines"
    return str(problem["msg"]).removeprefix("Value error, ").removeprefix("Input ").split(", unable to")[0]


def _unknown(key: str, value: object, keys: set[str]) -> str:
    """Returns the message for an unknown key, with the likeliest correction."""
    if key in keys:
        return f"{key} does not apply to this {key.rpartition('.')[0]}.name."
    section, _, name = key.rpartition(".")
    siblings = {known.rpartition(".")[2]: known for known in keys if known.rpartition(".")[0] == section}
    close = difflib.get_close_matches(name, siblings, n=1, cutoff=0.6)
    initials = "".join(word[:1] for word in name.split("_"))
    moved = sorted(known for known in keys if known.rpartition(".")[2] in (name, initials))
    if close:
        below = f".{next(iter(value))}" if isinstance(value, dict) and len(value) == 1 else ""
        if siblings[close[0]] + below not in keys:
            below = ""
        return f"Unknown key {key}{below}. Did you mean {siblings[close[0]]}{below}?"
    if moved:
        return f"Unknown key {key}. Did you mean {' or '.join(moved)}?"
    return f"Unknown key {key}. The keys here are: {', '.join(sorted(siblings))}."
