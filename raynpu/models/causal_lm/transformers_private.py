"""Every use of transformers' internals for causal language models: underscore names, unexported modules and source.

tests/unit/models/causal_lm/test_transformers_private.py fails when transformers changes one of them.
The imports are inside the functions, since reading a config must not import transformers' modeling code.
"""

from __future__ import annotations

import ast
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from torch import Tensor, nn
    from transformers import PreTrainedConfig, PreTrainedModel, WeightConverter

# Families and their code


def causal_lm_families() -> Collection[str]:
    """Returns the model types of transformers' own causal language models, without importing each family."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def modeling_module_name(family: str) -> str:
    """Returns the name of the Python module that defines a family's layers."""
    return f"transformers.models.{family}.modeling_{family}"


def activation_class(name: str) -> type[nn.Module]:
    """Returns the class of the module that transformers builds for a config's `hidden_act`."""
    from transformers.activations import ACT2FN

    return type(ACT2FN[name])


def forward_without_hub_kernels(module: nn.Module) -> Callable[..., object] | None:
    """Returns the `forward` that the `kernels` package has wrapped in the module's class, or None if it has not."""
    forward = type(module).forward
    is_wrapped = getattr(forward, "__globals__", {}).get("__name__", "").startswith("kernels.")
    return getattr(forward, "__wrapped__", forward) if is_wrapped else None


@cache
def names_defined_in(module_name: str) -> list[str]:
    """Returns the names of the functions and classes that a module defines at its top level.

    This parses the source, since the live module does not show whether a replaced name was defined or imported.
    """
    body = ast.parse(inspect.getsource(sys.modules[module_name])).body
    return [node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]


def undeclared_settings(config_class: type[PreTrainedConfig], modeling: ModuleType) -> set[str]:
    """Returns the names in a config class's `kwargs.pop` or `kwargs.get`, and in its model's `getattr(config, ...)`.

    This parses the source. transformers lists these settings nowhere, and a trial run would miss every branch
    that it does not take.
    """
    names: list[ast.expr] = []
    for function, arguments in _calls_in(config_class):
        if function.endswith(("kwargs.pop", "kwargs.get")):
            names += arguments[:1]
    for function, arguments in _calls_in(modeling):
        if function == "getattr" and ast.unparse(arguments[0]) in ("config", "self.config"):
            names += arguments[1:2]
    return {name.value for name in names if isinstance(name, ast.Constant) and isinstance(name.value, str)}


def _calls_in(code: type | ModuleType) -> Iterator[tuple[str, list[ast.expr]]]:
    """Yields the function's name and the positional arguments of each call in the source."""
    for node in ast.walk(ast.parse(inspect.getsource(code))):
        if isinstance(node, ast.Call):
            yield ast.unparse(node.func), node.args


# Configs


def encode_special_floats(config_class: type[PreTrainedConfig], values: dict[str, Any]) -> dict[str, Any]:
    """Returns the values with infinity and NaN written as they are in a config.json."""
    return config_class._encode_special_floats(values)


def decode_special_floats(config_class: type[PreTrainedConfig], values: dict[str, Any]) -> dict[str, Any]:
    """Reverses `encode_special_floats`."""
    return config_class._decode_special_floats(values)


# Attention


def attention_implementation(config: PreTrainedConfig) -> str:
    """Returns the name in `AttentionInterface` of the function that the model's attention layers call."""
    return config._attn_implementation


def set_attention_implementation(config: PreTrainedConfig, name: str) -> None:
    """Selects a function of `AttentionInterface`.

    The public `set_attn_implementation` walks all modules, which is slow for a choice made in each forward pass. It
    also only warns, and changes nothing, where it cannot read the source of the model's class, as in a notebook.
    """
    config._attn_implementation = name


def stock_sdpa() -> tuple[Callable[..., tuple[Tensor, None]], Callable[..., Tensor | None]]:
    """Returns transformers' own SDPA attention and mask functions, whatever has been registered as "sdpa" since."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import sdpa_mask

    return sdpa_attention_forward, sdpa_mask


# Building a model


def no_init_weights() -> AbstractContextManager[None]:
    """Returns a context in which building a model skips the initialization of its weights."""
    from transformers import initialization

    return initialization.no_init_weights()


def init_weights(module: nn.Module, ancestors: Iterable[nn.Module]) -> None:
    """Initializes one module by the scheme of the nearest transformers model. `ancestors` go from it to the root."""
    owner: PreTrainedModel = next(each for each in (module, *ancestors) if hasattr(each, "_init_weights"))
    owner._init_weights(module)


def block_class_names(model: PreTrainedModel) -> Collection[str]:
    """Returns the class names of the modules that must stay on one device, such as the decoder layer."""
    return model._no_split_modules or ()


# Weight conversion. transformers exports the operations, but applies them only to a whole model at once.


class RenamedKey(NamedTuple):
    """A key of a weights file, and what `from_pretrained` does with it."""

    key: str
    # The tensor's name in memory.
    name: str
    # The converter that takes the tensor, and the source pattern that matched. Both are None for a plain renaming.
    converter: WeightConverter | None
    pattern: str | None


def rename_stored_keys(keys: Iterable[str], model: PreTrainedModel) -> Iterator[RenamedKey]:
    """Yields the keys of a weights file with their names in memory, in the order in which transformers loads them."""
    from transformers import WeightConverter
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, dot_natural_key, rename_source_key

    steps = get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    tensors = model.state_dict()
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, tensors)
        if name not in tensors and key in tensors:
            yield RenamedKey(key, key, None, None)
        else:
            yield RenamedKey(key, name, None if pattern is None else converter_of[pattern], pattern)


def is_ignored_on_load(name: str, model: PreTrainedModel) -> bool:
    """Whether `from_pretrained` silently drops a stored tensor of this name where the model lacks it."""
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_unexpected or ())


def weight_converters(model: PreTrainedModel) -> list[WeightConverter]:
    """Returns the converters that `save_pretrained` reverses, in the order in which loading applies them."""
    from transformers import WeightConverter
    from transformers.conversion_mapping import get_model_conversion_mapping

    return [step for step in get_model_conversion_mapping(model, add_legacy=False) if isinstance(step, WeightConverter)]


def converted_names(names: Iterable[str], converters: list[WeightConverter]) -> dict[str, str]:
    """Maps each name in memory that one of the converters produces to the key, or pattern of keys, that is stored."""
    from transformers.core_model_loading import rename_source_key

    reverses = [converter.reverse_transform() for converter in reversed(converters)]
    renamed = {name: rename_source_key(name, [], reverses) for name in names}
    return {name: key for name, (key, pattern) in renamed.items() if pattern is not None}


def to_stored_form(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors under the keys, and in the layouts, that `save_pretrained` would write."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def dequantize_fp8(values: Tensor, scales: Tensor) -> Tensor:
    """Multiplies fp8 or packed fp4 values by the scales of their equally large blocks, and returns fp32."""
    import torch
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)


def dequantize_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """Returns a stack of gpt-oss's experts in fp32, in the layout that the model has in memory."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def names_kept_in_fp32(model: PreTrainedModel) -> Collection[str]:
    """Returns parts of the names of the tensors that transformers loads in fp32 whatever the model's dtype."""
    return getattr(model, "_keep_in_fp32_modules_strict", None) or ()


# The experts interface


def has_experts_interface(cls: type) -> bool:
    """Whether the class comes from a modeling file of transformers whose experts use its experts interface."""
    is_of_a_family = cls.__module__.startswith("transformers.models.")
    return is_of_a_family and hasattr(sys.modules[cls.__module__], "use_experts_implementation")


def apply_gate(experts: nn.Module, gate_and_up: Tensor) -> Tensor:
    """Applies the gated activation of an experts module to the result of its first product."""
    return experts._apply_gate(gate_and_up)  # type: ignore[operator]


def has_default_gate(experts: nn.Module) -> bool:
    """Whether an experts module multiplies the activation of its first half of the values by their second half."""
    from transformers.integrations import moe

    return getattr(experts._apply_gate, "__func__", None) is moe._default_apply_gate


def apply_post_expert_norm(experts: nn.Module, rows: Tensor, expert_of_row: Tensor) -> Tensor:
    """Applies each expert's own norm to its results, in a family that has such norms."""
    return experts._apply_post_expert_norm(rows, expert_of_row)  # type: ignore[operator]
