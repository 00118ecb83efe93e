"""Reads and replaces single settings of a checked config, by their dotted keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import TypeVar

from pydantic import BaseModel

Settings = TypeVar("Settings", bound=BaseModel)


@dataclass(frozen=True)
class GivenKeys:
    """The keys that a job's own files and overrides set, as opposed to defaults and to a run's stored config."""

    # Two configs with the same values are equal, wherever the values came from.
    keys: frozenset[str] = field(default=frozenset(), compare=False)
    # Whether the other keys come from a stored config.
    over_stored: bool = field(default=False, compare=False)


def setting(config: BaseModel, key: str) -> object:
    """Returns the value of a key such as `train.micro_batch_size`."""
    return reduce(getattr, key.split("."), config)


def with_settings(config: Settings, changes: Mapping[str, object]) -> Settings:
    """Returns a copy of the config with new values for these keys. Their sections validate them."""
    for key, value in changes.items():
        name, _, rest = key.partition(".")
        section = getattr(config, name)
        if "." in rest:
            section = with_settings(section, {rest: value})
        else:
            checked = type(section).model_validate(dict(section) | {rest: value})
            section = section.model_copy(update={rest: getattr(checked, rest)})
        config = config.model_copy(update={name: section})
    return config
