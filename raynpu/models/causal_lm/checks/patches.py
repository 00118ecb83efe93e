"""Finds the parts of transformers' code that the user has monkey-patched, which affects every model in the process."""

import sys
from types import FunctionType

from torch import nn
from transformers import AttentionInterface, PreTrainedModel

from raynpu.models.causal_lm import transformers_private
from raynpu.models.changes import is_library_code


def patched_code(model: nn.Module) -> list[str]:
    """Returns the names of the patched functions and classes among those that the model's family defines."""
    families = {cls.__module__ for module in model.modules() for cls in type(module).__mro__}
    patched = []
    for family in sorted(name for name in families if name.startswith("transformers.models.")):
        for name in transformers_private.names_defined_in(family):
            member = getattr(sys.modules[family], name, None)
            if _is_users(member):
                patched.append(name)
            elif isinstance(member, type) and _is_users(getattr(member, "forward", None)):
                patched.append(f"{name}.forward")
    return patched


def has_own_attention(model: PreTrainedModel) -> bool:
    """Whether the model's attention is a function that the user has registered."""
    function = AttentionInterface().get(transformers_private.attention_implementation(model.config))
    return function is not None and not is_library_code(function)


def _is_users(member: object) -> bool:
    """Whether a function or class is the user's code."""
    if not isinstance(member, type | FunctionType) or is_library_code(member):
        return False
    # An installed package's wrapper does not count: transformers takes some from the optional packages it finds.
    return "-packages" not in getattr(getattr(member, "__code__", None), "co_filename", "")
