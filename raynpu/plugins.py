"""The user's own classes, which a config names as `package.module:Class`.

A class from a notebook's cell or a script has no module to import, so it is pickled by value. It goes only to
processes that the user's own call starts, and is never stored with a run.
"""

import base64
import importlib
import inspect
import os
import sys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from raynpu.errors import InputError

_MAIN = "__main__"
# How a submitted job or a sweep's trial gets the pickled classes.
VARIABLE = "RAYNPU_CELL_CLASSES"
# Linux takes 128 KB for one variable.
_MOST_CHARACTERS = 100_000
# What this process has packed or unpacked. Unpickling a class that it has would cut it off from its globals.
_at_hand: set[str] = set()


def is_import_path(name: str) -> bool:
    module, _, class_name = name.partition(":")
    return class_name.isidentifier() and all(part.isidentifier() for part in module.split("."))


def import_path(cls: type) -> str:
    if "." in cls.__qualname__:
        raise InputError(f"Define {cls.__qualname__} at the top level of a module or a cell.")
    # A stored config must not depend on raynpu's submodules.
    module = "raynpu" if cls.__module__.startswith("raynpu.") else cls.__module__
    return f"{module}:{cls.__qualname__}"


def load_class(name: str, key: str, base: type, base_name: str) -> Any:
    """The subclass of `base` that the config's `key` names."""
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
    cls: type, name: str, key: str, arguments: Mapping[str, Any], positional: Sequence[Any] = ()
) -> None:
    """Refuses `arguments` that the constructor does not take, without calling it."""
    try:
        inspect.signature(cls).bind(*positional, **arguments)
    except TypeError as error:
        raise InputError(f"{key}={name} cannot be built from its arguments: {error}.") from None


def pack(names: Iterable[str], model_family: Any) -> str | None:
    """What another process needs to find the classes in `names`, and a family that the user has registered."""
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
    _at_hand.add(packed)
    return packed


def unpack(packed: str | None) -> None:
    if not packed or packed in _at_hand:
        return
    _at_hand.add(packed)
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
    if packed and len(packed) > _MOST_CHARACTERS:
        raise InputError(
            f"The classes from this notebook or script take {len(packed):,} bytes with the globals that they use; "
            f"another job can be sent {_MOST_CHARACTERS:,}. Load data inside `dataset`, or move them to a module."
        )
    return {VARIABLE: packed} if packed else {}


def _registered_model(family: Any) -> tuple[Any, Any] | None:
    """The config and model classes of a family that was added with `AutoModelForCausalLM.register`."""
    auto = sys.modules.get("transformers.models.auto.modeling_auto")
    if auto is None or not isinstance(family, str):
        return None
    from transformers import CONFIG_MAPPING

    if family not in CONFIG_MAPPING or CONFIG_MAPPING[family] not in auto.MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    model_class = auto.MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[family]]
    return None if model_class.__module__.startswith("transformers.") else (CONFIG_MAPPING[family], model_class)
