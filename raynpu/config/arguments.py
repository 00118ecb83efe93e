"""Handles the `arguments` of callbacks, trackers and optimizers, in which `{from_env: NAME}` reads a variable."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from raynpu.config.schema import Config
from raynpu.errors import InputError
from raynpu.redaction import NOT_STORED, is_secret

_FROM_ENV = "from_env"
# A shorter value may well be an ordinary word of a message.
_SHORTEST_TO_HIDE = 6


def resolved(arguments: Mapping[str, object]) -> dict[str, Any]:
    """Returns a copy of the arguments with each variable's value in its place."""
    return {name: _resolved(value) for name, value in arguments.items()}


def check_secrets(config: Config) -> None:
    """Refuses a variable that is not set, and a secret that came from a stored config and so has no value."""
    for place, _, value in _leaves(config):
        if value == NOT_STORED:
            raise InputError(
                f"{place} is a secret, and was not stored with the run. Give it again, or name the environment "
                f"variable that holds it, as in {{{_FROM_ENV}: MY_TOKEN}}."
            )
        if (variable := _variable_in(value)) is not None and not os.environ.get(variable):
            raise InputError(f"{place} names the environment variable {variable}, which this job does not have.")


def refuse_written_secrets(config: Config, why: str) -> None:
    """Refuses a secret that is given as a value, where the settings would pass through something that stores them."""
    for place, name, value in _leaves(config):
        if is_secret(name, value):
            raise InputError(
                f"{place} is a secret, and {why}. Name the environment variable that holds it instead, "
                f"as in {{{_FROM_ENV}: MY_TOKEN}}."
            )


def variables_of(config: Config) -> dict[str, str]:
    """Returns the variables that the arguments name, for ranks on nodes that lack them."""
    names = (_variable_in(value) for _, _, value in _leaves(config))
    return {name: os.environ[name] for name in names if name and name in os.environ}


def without_secrets(text: str, config: Config) -> str:
    """Removes the arguments' secrets from a message. A client's error often quotes its address or its key."""
    written = [str(value) for _, name, value in _leaves(config) if is_secret(name, value)]
    secrets = [*written, *variables_of(config).values()]
    # An HTTP client names the host and the path apart.
    paths = [secret.split("/", 3)[3] for secret in secrets if "://" in secret and secret.count("/") >= 3]
    for secret in sorted([*secrets, *paths], key=len, reverse=True):
        if len(secret) >= _SHORTEST_TO_HIDE:
            text = text.replace(secret, NOT_STORED)
    return text


def _variable_in(value: object) -> str | None:
    return str(value[_FROM_ENV]) if isinstance(value, dict) and value.keys() == {_FROM_ENV} else None


def _resolved(value: object) -> object:
    if (variable := _variable_in(value)) is not None:
        return os.environ[variable]
    if isinstance(value, dict):
        return resolved(value)
    return [_resolved(item) for item in value] if isinstance(value, list) else value


def _leaves(config: Config) -> Iterator[tuple[str, str, object]]:
    """Yields each value among the arguments, with its place for a message and its own name."""

    def walk(place: str, name: str, value: object) -> Iterator[tuple[str, str, object]]:
        if isinstance(value, dict) and _variable_in(value) is None:
            for inner, item in value.items():
                yield from walk(f"{place}.{inner}", inner, item)
        elif isinstance(value, list):
            for item in value:
                yield from walk(place, name, item)
        else:
            yield place, name, value

    for entry in [*config.callbacks, *config.log.trackers, config.optimizer]:
        for name, value in getattr(entry, "arguments", {}).items():
            yield from walk(f"{entry.name}'s argument {name}", name, value)
