"""The parts of transformers' own code that the user has replaced, for every model in the process."""

import inspect
import re
import sys
from functools import cache
from types import FunctionType
from typing import Any

from transformers import AttentionInterface, PreTrainedModel

from raynpu.models.changes import is_library_code


def patched_code(model: Any) -> list[str]:
    """The names of such functions and classes, among those that the model's family defines."""
    families = {cls.__module__ for module in model.modules() for cls in type(module).__mro__}
    patched = []
    for family in sorted(name for name in families if name.startswith("transformers.models.")):
        for name in _defined_in(family):
            member = getattr(sys.modules[family], name, None)
            if _is_users(member):
                patched.append(name)
            elif isinstance(member, type) and _is_users(getattr(member, "forward", None)):
                patched.append(f"{name}.forward")
    return patched


def has_own_attention(model: PreTrainedModel) -> bool:
    """Whether its attention is a function that the user has registered."""
    function = AttentionInterface().get(model.config._attn_implementation)
    return function is not None and not is_library_code(function)


def _is_users(member: Any) -> bool:
    """An installed package's wrapper is none: transformers takes some from whatever optional ones it finds."""
    if not isinstance(member, type | FunctionType) or is_library_code(member):
        return False
    return "-packages" not in getattr(getattr(member, "__code__", None), "co_filename", "")


@cache
def _defined_in(module_name: str) -> list[str]:
    return re.findall(r"^(?:def|class) (\w+)", inspect.getsource(sys.modules[module_name]), re.MULTILINE)
