"""Freezes the parameters that `train.freeze` names."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from raynpu.errors import InputError

_RANGE = re.compile(r"([0-9]+)-([0-9]+)")
_INDEX = re.compile(r"(?<![^.])[0-9]+(?![^.])")
_MOST_NAMED = 12


def freeze(model: nn.Module, patterns: Iterable[str]) -> dict[str, nn.Parameter]:
    """Freezes the parameters that the patterns match, and returns them by name. A tied weight has several names."""
    frozen: dict[str, nn.Parameter] = {}
    for pattern in patterns:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        matched = {name: parameter for name, parameter in parameters.items() if matches(name, pattern)}
        if not matched:
            raise InputError(f"train.freeze has {pattern}, which matches no parameter. They are: {_names(parameters)}.")
        frozen |= matched
    for parameter in frozen.values():
        parameter.requires_grad_(False)
    if frozen and not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("train.freeze matches every parameter, so there is nothing left to train.")
    return frozen


def check_still_frozen(frozen: dict[str, nn.Parameter]) -> None:
    """Refuses a frozen parameter that adding the LoRA adapters has made trainable."""
    for name in (name for name, parameter in frozen.items() if parameter.requires_grad):
        raise InputError(f"train.freeze matches {name}, which model.lora.train_modules trains. Leave it out of one.")


def matches(name: str, pattern: str) -> bool:
    """Returns whether the pattern's parts, which dots divide, match consecutive parts of the name."""
    parts = name.split(".")
    wanted = pattern.split(".")
    starts = range(len(parts) - len(wanted) + 1)
    return any(all(map(_matches_part, parts[start:], wanted)) for start in starts)


def _matches_part(part: str, pattern: str) -> bool:
    if bounds := _RANGE.fullmatch(pattern):
        return part.isdecimal() and int(bounds[1]) <= int(part) <= int(bounds[2])
    return fnmatchcase(part, pattern)


def _names(parameters: Iterable[str]) -> str:
    """Lists the modules that hold the parameters, with a `*` for each index."""
    modules = dict.fromkeys(_INDEX.sub("*", name.rpartition(".")[0] or name) for name in parameters)
    return ", ".join(list(modules)[:_MOST_NAMED]) + (" and more" if len(modules) > _MOST_NAMED else "")
