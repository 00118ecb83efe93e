"""Builds a transformers config from `model.family` and `model.config`, with small sizes where none are given."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import sys
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

import transformers

from raynpu.config.layers import Tree
from raynpu.config.validation import nearest
from raynpu.data.text.tokenizing.tokenizer import Tokenizer
from raynpu.errors import InputError
from raynpu.models.causal_lm import transformers_private
from raynpu.models.causal_lm.schema import ModelConfig
from raynpu.models.whole_numbers import with_floats

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

VOCABULARY_MULTIPLE = 128
_SMALL = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
_SIZES = (*_SMALL, "intermediate_size", "num_key_value_heads", "head_dim", "vocab_size", "max_position_embeddings")
# Where these are left out, raynpu's value takes the place of the family's own.
OWN_DEFAULTS = (*_SIZES, "bos_token_id", "eos_token_id", "pad_token_id")
# Suffixes of the generation settings that must be floats. transformers refuses an int only once it generates.
_FLOATS_OF_GENERATION = ("temperature", "_penalty", "_p", "_cutoff")
# These would have transformers fetch code or other files, or read the weights in another way.
FOREIGN = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config", "transformers_weights")


def transformers_config(model: ModelConfig, tokenizer: Tokenizer, seq_len: int) -> PreTrainedConfig:
    """Validates the `model` section and returns its transformers config, with raynpu's defaults filled in."""
    config_class: type = class_of(model.family)
    if unknown := unknown_keys(config_class, model.config.keys() - model.extra_config.keys()):
        name = unknown[0]
        hint = nearest(str(name), _declared(config_class))
        raise InputError(f"Unknown key model.config.{name} for the {model.family} family.{hint}")
    given = {field_for(config_class, name): value for name, value in (model.extra_config | model.config).items()}
    sizes = _defaults({name: given.get(field_for(config_class, name), size) for name, size in _SMALL.items()})
    defaults = sizes | {
        "vocab_size": -(-tokenizer.size // VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE,
        "max_position_embeddings": seq_len,
        "bos_token_id": tokenizer.prefix[0] if tokenizer.prefix else tokenizer.end_of_text,
        "eos_token_id": tokenizer.end_of_text,
        "pad_token_id": None,
    }
    values = {field_for(config_class, name): defaults[name] for name in defaulted(config_class)} | given
    _check_sizes({name: values.get(field_for(config_class, name)) for name in _SIZES}, given, tokenizer, seq_len)
    return build_config(config_class, values)


def generation_config(model: ModelConfig) -> transformers.GenerationConfig | None:
    """Returns `model.generation` as a `GenerationConfig`, or None if it is empty and the model's config supplies it."""
    settings = {
        name: float(value) if type(value) is int and name.endswith(_FLOATS_OF_GENERATION) else value
        for name, value in copy.deepcopy(model.generation).items()
    }
    try:
        return transformers.GenerationConfig(**settings) if settings else None
    except (ValueError, TypeError) as error:
        raise InputError(f"model.generation is not valid: {' '.join(str(error).split())}") from None


def is_causal_lm(config_class: type[PreTrainedConfig]) -> bool:
    return config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def is_registered_by_user(model: PreTrainedModel) -> bool:
    return not _is_from_transformers(type(model))


def _is_from_transformers(cls: type) -> bool:
    return cls.__module__.startswith("transformers.")


def _is_family(name: str | None) -> bool:
    """Whether the model type is a causal LM of transformers, or was added with `AutoModelForCausalLM.register`."""
    if name in transformers_private.causal_lm_families():
        return True
    return name in transformers.CONFIG_MAPPING and is_causal_lm(transformers.CONFIG_MAPPING[name])


def is_wrapper(name: object) -> bool:
    """Whether the model type generates text with a text model that it holds beside others, such as a vision tower."""
    if not isinstance(name, str) or name not in transformers.CONFIG_MAPPING:
        return False
    config_class = transformers.CONFIG_MAPPING[name]
    if "text_config" not in config_class.sub_configs or (_is_family(name) and "vocab_size" in defaulted(config_class)):
        return False
    return _is_family(name) or config_class in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING


def class_of(family: str) -> type[PreTrainedConfig]:
    """Returns a family's config class, and refuses a family that is not a plain causal language model."""
    if is_wrapper(family):
        raise InputError(
            f"model.family={family} is not a plain text model. With such a model as train.init_from, leave "
            "model.family unset: its text model trains. From scratch, name its text-only type."
        )
    if not _is_family(family):
        hint = nearest(family.lower(), transformers_private.causal_lm_families())
        raise InputError(f"model.family={family} is not a causal language model that transformers has.{hint}")
    config_class = transformers.CONFIG_MAPPING[family]
    if "vocab_size" not in defaulted(config_class):
        raise InputError(f"model.family={family} is not a plain text model. Try its text-only type.")
    return config_class


def build_config(config_class: type[PreTrainedConfig], values: Tree) -> PreTrainedConfig:
    """Builds the config that transformers would read from a config.json with these values."""
    for name in FOREIGN:
        if values.get(name) is not None:
            raise InputError(f"model.config.{name} is not supported.")
    try:
        decoded = transformers_private.decode_special_floats(config_class, copy.deepcopy(values))
        return config_class(**with_floats(config_class, decoded))
    except Exception as error:  # Its validators raise errors of their own kinds.
        reason = " ".join(str(error).split())
        raise InputError(f"model.config is not a valid {config_class.model_type}: {reason}") from None


def field_for(config_class: type[PreTrainedConfig], name: str) -> str:
    """Returns the canonical name of a setting that has aliases.

    An entry of `attribute_map` may lead to the declared field, or away from it.
    """
    aliases = config_class.attribute_map
    fields = _fields(config_class)
    target = aliases.get(name, name)
    return next(
        (other for other in (target, *aliases) if other in fields and aliases.get(other, other) == target), target
    )


def defaulted(config_class: type[PreTrainedConfig]) -> list[str]:
    """Returns the settings of `OWN_DEFAULTS` that this family has."""
    return [name for name in OWN_DEFAULTS if config_class.attribute_map.get(name, name) in _fields(config_class)]


def unknown_keys(config_class: type, names: Iterable[str]) -> list[str]:
    """Returns the names that the family neither declares nor reads in its code."""
    undeclared = [name for name in names if name not in _declared(config_class)]
    return [name for name in undeclared if name not in _read_by_code(config_class)]


def old_rope_names(config_class: type[PreTrainedConfig]) -> dict[str, str]:
    """Maps each entry of `rope_parameters` that was once a config field to that field's name."""
    if config_class.model_type.startswith("gpt_neox"):
        return {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
    if config_class.model_type == "modernbert-decoder":
        return {"rope_theta": "global_rope_theta"}
    return {"rope_theta": "rope_theta", "partial_rotary_factor": "partial_rotary_factor"}


def _fields(config_class: Any) -> set[str]:
    fields = {field.name for field in dataclasses.fields(config_class)}
    # The user's class may name its settings in `__init__`, or as attributes without a type.
    for cls in config_class.__mro__:
        if issubclass(cls, transformers.PreTrainedConfig) and not _is_from_transformers(cls):
            fields |= inspect.signature(cls.__init__).parameters.keys() - {"self", "args", "kwargs"}
            fields |= {name for name, value in vars(cls).items() if isinstance(value, int | float) and name[0] != "_"}
    return fields


@cache
def _declared(config_class: type[PreTrainedConfig]) -> set[str]:
    """Returns the names of the config's fields, with their aliases and older names."""
    fields = _fields(config_class)
    aliases = config_class.attribute_map
    # Older names that transformers still folds into `rope_parameters`.
    rope = {"rope_scaling", *old_rope_names(config_class).values()}
    # raynpu has a balancing loss for every mixture, and transformers for some only.
    if any("expert" in name for name in fields):
        fields.add("router_aux_loss_coef")
    return fields | {*aliases, *aliases.values()} | (rope if "rope_parameters" in fields else set())


@cache
def _read_by_code(config_class: type[PreTrainedConfig]) -> set[str]:
    """Returns the settings that a family's code reads although its config may not declare them.

    Qwen3-MoE's `head_dim` is an example.
    """
    # For a user's class, read its base class in transformers, since a notebook's cell has no source file.
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    stock_config, stock_model = (
        next(filter(_is_from_transformers, cls.__mro__)) for cls in (config_class, model_class)
    )
    return transformers_private.undeclared_settings(stock_config, sys.modules[stock_model.__module__])


def stated_length(model: ModelConfig) -> int | None:
    """Returns the longest context that the model takes, if its config states one."""
    given = model.extra_config | model.config
    length = given.get(
        field_for(class_of(model.family), "max_position_embeddings"), given.get("max_position_embeddings")
    )
    return length if type(length) is int and length > 0 else None


def fixed_positions(model: Tree, seq_len: int) -> dict[str, int]:
    """Returns the setting that keeps a learned position table at its trained size when `data.seq_len` changes."""
    if not _is_family(model.get("family")):
        return {}
    config_class = transformers.CONFIG_MAPPING[model["family"]]
    fields = _fields(config_class)
    name = config_class.attribute_map.get("max_position_embeddings", "max_position_embeddings")
    is_stated = {name, "max_position_embeddings"} & model.get("config", {}).keys()
    return {} if is_stated or "rope_parameters" in fields or name not in fields else {name: seq_len}


def check_lengthening(model: ModelConfig, config: PreTrainedConfig) -> None:
    """Refuses a phase with a longer context if the larger default length would change the steps before it."""
    name = field_for(type(config), "max_position_embeddings")
    if {name, "max_position_embeddings"} & (model.extra_config | model.config).keys():
        return
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = {each.get("rope_type", "default") for each in (rope, *rope.values()) if isinstance(each, dict)}
    if name in _fields(type(config)) and (not rope or kinds - {"default", "linear"}):
        raise InputError(
            f"A phase lengthens the context, and this {model.family} model's positions depend on their number. "
            f"State model.config.{name} from the run's start."
        )


def check_rotary_width(model: PreTrainedModel, layer_config: PreTrainedConfig) -> None:
    """Refuses a model whose rotary embedding is wider than its heads, as happens with an odd head width."""
    frequencies = getattr(getattr(model.base_model, "rotary_emb", None), "inv_freq", None)
    if frequencies is not None:
        width = getattr(layer_config, "head_dim", None) or layer_config.hidden_size // layer_config.num_attention_heads
        if 2 * len(frequencies) > width:
            raise InputError(f"model.config gives heads of width {width}; rotary embedding needs an even width.")


def _defaults(sizes: Tree) -> Tree:
    for name, size in sizes.items():
        _check_count(name, size)
    width = sizes["hidden_size"]
    heads = sizes["num_attention_heads"]
    return sizes | {"intermediate_size": 4 * width, "num_key_value_heads": heads, "head_dim": width // heads}


def _check_count(name: str, value: object) -> None:
    if type(value) is not int or not 0 < value <= (4096 if name == "num_hidden_layers" else 2**24):
        limit = "4,096" if name == "num_hidden_layers" else f"{2**24:,}"
        raise InputError(f"model.config.{name} must be a whole number from 1 to {limit}; it is {value!r}.")


def _check_sizes(sizes: Tree, given: dict[str, object], tokenizer: Tokenizer, seq_len: int) -> None:
    width = sizes["hidden_size"]
    heads = sizes["num_attention_heads"]
    if width and heads and width % heads and "head_dim" not in given:
        raise InputError(f"model.config.num_attention_heads={heads} does not divide hidden_size={width}.")
    for name, value in sizes.items():
        # Some families take a size for each layer.
        for size in [] if value is None else value if isinstance(value, list) else [value]:
            _check_count(name, size)
    if heads and heads % (sizes["num_key_value_heads"] or heads):
        groups = sizes["num_key_value_heads"]
        raise InputError(f"model.config.num_key_value_heads={groups} does not divide num_attention_heads={heads}.")
    if (sizes["vocab_size"] or 0) < tokenizer.size:
        raise InputError(f"model.config.vocab_size={sizes['vocab_size']} is below the tokenizer's {tokenizer.size}.")
    if (sizes["max_position_embeddings"] or seq_len) < seq_len:
        longest = sizes["max_position_embeddings"]
        raise InputError(
            f"model.config.max_position_embeddings={longest} is below data.seq_len={seq_len}, or a phase's."
        )
