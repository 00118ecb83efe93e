"""Loads and checks the classes that the config's `callbacks` names."""

from pydantic import ValidationError

from raynpu.callbacks.base import Callback
from raynpu.config.arguments import resolved
from raynpu.config.extensions import CallbackConfig
from raynpu.config.layers import Tree
from raynpu.config.schema import Config
from raynpu.errors import InputError
from raynpu.plugins import check_arguments, load_class
from raynpu.redaction import NOT_STORED, redact_all


def callback_class(entry: CallbackConfig) -> type[Callback]:
    return load_class(entry.name, "callbacks", Callback, "raynpu.Callback")


def check_callbacks(config: Config) -> None:
    """Checks each callback's class and arguments in the driver.

    Only built-in callbacks are constructed, since a user's constructor may need a rank's device or files.
    """
    for entry in config.callbacks:
        cls = callback_class(entry)
        check_arguments(cls, entry.name, "callbacks", entry.arguments)
        if cls.__module__.startswith("raynpu."):
            try:
                cls(**resolved(entry.arguments))
            except ValidationError as error:
                problem = error.errors()[0]
                raise InputError(f"callbacks={entry.name}: {problem['loc'][0]}: {problem['msg']}.") from None


def has_same_callbacks(config: Config, stored: Tree) -> bool:
    """Returns whether a checkpoint's config has the same callbacks, so that their decisions still hold."""
    return _same_but_for_secrets(redact_all(stored.get("callbacks", [])), redact_all(config.plain())["callbacks"])


def _same_but_for_secrets(then: object, now: object) -> bool:
    if isinstance(then, dict) and isinstance(now, dict):
        return then.keys() == now.keys() and all(_same_but_for_secrets(then[name], now[name]) for name in then)
    if isinstance(then, list) and isinstance(now, list):
        return len(then) == len(now) and all(map(_same_but_for_secrets, then, now))
    return bool(then == now or NOT_STORED in (then, now))
