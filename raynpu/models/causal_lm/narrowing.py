"""Narrows a tensor once where several products take it. Autocast would do that for each, and keep every copy."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from raynpu.kernels.autocast import as_under_autocast
from raynpu.models.changes import has_hooks, is_library_code, runs_code_of


def narrowed_for(layers: Iterable[nn.Module], hidden: Tensor) -> Tensor:
    """The user's own layer or hook may count on getting fp32. A compiler merges the casts itself."""
    if torch.compiler.is_compiling():
        return hidden
    is_stock = all(is_library_code(type(layer).forward) and not has_hooks(layer) for layer in layers)
    return as_under_autocast(hidden) if is_stock else hidden


def narrow_shared_inputs(base_model: Any, family: str) -> None:
    """Attention's input, and the rotary tables, which every layer reads. The attention must be the family's own."""
    for module in base_model.modules():
        if hasattr(module, "is_causal"):
            module.register_forward_pre_hook(_narrow_hidden_states, with_kwargs=True)
        elif type(module).__name__.endswith("RotaryEmbedding") and runs_code_of(module, family):
            module.register_forward_hook(_narrow_tables)


def _narrow_hidden_states(attention: nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or "hidden_states" not in keywords or has_hooks(attention):
        return None
    return arguments, keywords | {"hidden_states": narrowed_for(attention.children(), keywords["hidden_states"])}


def _narrow_tables(embedding: nn.Module, arguments: Any, tables: tuple[Tensor, ...]) -> Any:
    return None if torch.compiler.is_compiling() or has_hooks(embedding) else tuple(map(as_under_autocast, tables))
