"""Loads the user's classes, which a config names as `package.module:Class`.

A class from a notebook cell or a script has no module to import, so it is pickled by value. The pickle goes only to
processes that the user's own call starts, and is never stored with a run.
"""

from __future__ import annotations

import base64
import importlib
import inspect
import os
import sys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raynpu.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_MAIN = "__main__"
# The environment variable that carries the pickled classes to a submitted job or a sweep's trial.
VARIABLE = "RAYNPU_CELL_CLASSES"
# Linux limits one environment variable to 128 KB.
_MOST_CHARACTERS = 100_000
# The pickles that this process has made or loaded. Loading one again would cut its classes off from their globals.
_loaded_pickles: set[str] = set()


def is_import_path(name: str) -> bool:
    module, _, class_name = name.partition(":")
    return class_name.isidentifier() and all(part.isidentifier() for part in module.split("."))


def import_path(cls: type) -> str:
    """Returns the `module:Class` name under which a config stores a class."""
    if "." in cls.__qualname__:
        raise InputError(f"Define {cls.__qualname__} at the top level of a module or a cell.")
    # A stored config must not depend on raynpu's submodules.
    module = "raynpu" if cls.__module__.startswith("raynpu.") else cls.__module__
    return f"{module}:{cls.__qualname__}"


def load_class(name: str, key: str, base: type, base_name: str) -> Any:
    """Imports the subclass of `base` that `name` refers to. `key` is the config key, for error messages."""
    module_name, _, class_name = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    unpack(os.environ.get(VARIABLE))
    try:
        found = getattr(importlib.import_module(module_name), class_name, None)
    except Exception as error:  # Whatever the user's module raises.
        raise InputError(f"{key}={name} cannot be imported: {type(error).__name__}: {error}.") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{key}={name}: {module_name} has no subclass of {base_name} named {class_name}.")
    if missing := sorted(getattr(found, "__abstractmethods__", ())):
        raise InputError(f"{key}={name} must also define {', '.join(missing)}.")
    return found


def check_arguments(
    cls: type, name: str, key: str, arguments: Mapping[str, Any], positional: Sequence[object] = ()
) -> None:
    """Refuses `arguments` that the constructor does not take, without calling it."""
    try:
        inspect.signature(cls).bind(*positional, **arguments)
    except TypeError as error:
        raise InputError(f"{key}={name} cannot be built from its arguments: {error}.") from None


def pack(names: Iterable[str], model_family: object) -> str | None:
    """Pickles the classes that another process cannot import, or returns None if there are none.

    These are the classes in `names` that are defined in `__main__`, and the classes of `model_family` if the user has
    registered that family with transformers.
    """
    in_main = [name.partition(":")[2] for name in names if name.startswith(f"{_MAIN}:")]
    classes = {name: getattr(sys.modules[_MAIN], name) for name in in_main if hasattr(sys.modules[_MAIN], name)}
    registered = _registered_model(model_family)
    if not classes and not registered:
        return None
    import cloudpickle

    try:
        packed = base64.b64encode(zlib.compress(cloudpickle.dumps((classes, registered)))).decode()
    except Exception as error:  # Whatever an object's own way of pickling raises.
        users = ", ".join(classes) or f"model.family={model_family}"
        raise InputError(f"{users} uses a global that cannot be sent to the workers: {error}") from None
    _loaded_pickles.add(packed)
    return packed


def unpack(packed: str | None) -> None:
    """Defines the classes from `pack` in this process's `__main__`, and registers the model family, if any."""
    if not packed or packed in _loaded_pickles:
        return
    _loaded_pickles.add(packed)
    import cloudpickle

    classes, registered = cloudpickle.loads(zlib.decompress(base64.b64decode(packed)))
    for name, cls in classes.items():
        if not hasattr(sys.modules[_MAIN], name):
            setattr(sys.modules[_MAIN], name, cls)
    if registered:
        from transformers import AutoConfig, AutoModelForCausalLM

        config_class, model_class = registered
        AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
        AutoModelForCausalLM.register(config_class, model_class, exist_ok=True)


def as_environment(packed: str | None) -> dict[str, str]:
    """Returns the environment variable that passes the result of `pack` to another job."""
    if packed and len(packed) > _MOST_CHARACTERS:
        raise InputError(
            f"The classes from this notebook or script take {len(packed):,} bytes with the globals that they use; "
            f"another job can be sent {_MOST_CHARACTERS:,}. Load data inside `dataset`, or move them to a module."
        )
    return {VARIABLE: packed} if packed else {}


def _registered_model(family: object) -> tuple[type[PreTrainedConfig], type[PreTrainedModel]] | None:
    """Returns the config and model classes of a family that was added with `AutoModelForCausalLM.register`."""
    auto = sys.modules.get("transformers.models.auto.modeling_auto")
    if auto is None or not isinstance(family, str):
        return None
    from transformers import CONFIG_MAPPING

    if family not in CONFIG_MAPPING or CONFIG_MAPPING[family] not in auto.MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    model_class = auto.MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[family]]
    return None if model_class.__module__.startswith("transformers.") else (CONFIG_MAPPING[family], model_class)
