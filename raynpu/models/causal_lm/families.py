"""A transformers config from `model.family` and `model.config`, with small sizes where none are given."""

import copy
import dataclasses
import inspect
import re
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from raynpu.config.validation import nearest
from raynpu.data.text.tokenizing.tokenizer import Tokenizer
from raynpu.errors import InputError
from raynpu.models.causal_lm.schema import ModelConfig
from raynpu.models.whole_numbers import with_floats

VOCABULARY_MULTIPLE = 128
_SMALL = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
_SIZES = (*_SMALL, "intermediate_size", "num_key_value_heads", "head_dim", "vocab_size", "max_position_embeddings")
# Where these are left out, raynpu's value takes the place of the family's own.
OWN_DEFAULTS = (*_SIZES, "bos_token_id", "eos_token_id", "pad_token_id")
# How the names end. transformers refuses a whole number for these only once it generates.
_FLOATS_OF_GENERATION = ("temperature", "_penalty", "_p", "_cutoff")
# These would have transformers fetch code or other files, or read the weights in another way.
FOREIGN = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config", "transformers_weights")


def transformers_config(model: ModelConfig, tokenizer: Tokenizer, seq_len: int) -> Any:
    config_class = class_of(model.family)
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


def generation_config(model: ModelConfig) -> Any:
    """None where the model's config is to supply it."""
    settings = {
        name: float(value) if type(value) is int and name.endswith(_FLOATS_OF_GENERATION) else value
        for name, value in copy.deepcopy(model.generation).items()
    }
    try:
        return transformers.GenerationConfig(**settings) if settings else None
    except (ValueError, TypeError) as error:
        raise InputError(f"model.generation is not valid: {' '.join(str(error).split())}") from None


def is_causal_lm(config_class: Any) -> bool:
    return config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def is_registered_by_user(model: Any) -> bool:
    return not _is_theirs(type(model))


def _is_theirs(cls: type) -> bool:
    return cls.__module__.startswith("transformers.")


def _is_family(name: Any) -> bool:
    """One of transformers' own, or one that was added with `AutoModelForCausalLM.register`."""
    if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return True
    return name in transformers.CONFIG_MAPPING and is_causal_lm(transformers.CONFIG_MAPPING[name])


def class_of(family: str) -> Any:
    if not _is_family(family):
        hint = nearest(family.lower(), MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
        raise InputError(f"model.family={family} is not a causal language model that transformers has.{hint}")
    config_class = transformers.CONFIG_MAPPING[family]
    if "vocab_size" not in defaulted(config_class):
        raise InputError(f"model.family={family} is not a plain text model. Try its text-only type.")
    return config_class


def build_config(config_class: Any, values: dict[str, Any]) -> Any:
    """As transformers reads a config.json that holds these values."""
    for name in FOREIGN:
        if values.get(name) is not None:
            raise InputError(f"model.config.{name} is not supported.")
    try:
        return config_class(**with_floats(config_class, config_class._decode_special_floats(copy.deepcopy(values))))
    except Exception as error:  # Its validators raise errors of their own kinds.
        reason = " ".join(str(error).split())
        raise InputError(f"model.config is not a valid {config_class.model_type}: {reason}") from None


def field_for(config_class: Any, name: str) -> str:
    """One name for a setting that has several. An alias may lead to the declared field, or away from it."""
    aliases = config_class.attribute_map
    fields = _fields(config_class)
    target = aliases.get(name, name)
    return next(
        (other for other in (target, *aliases) if other in fields and aliases.get(other, other) == target), target
    )


def defaulted(config_class: Any) -> list[str]:
    return [name for name in OWN_DEFAULTS if config_class.attribute_map.get(name, name) in _fields(config_class)]


def unknown_keys(config_class: Any, names: Iterable[str]) -> list[str]:
    undeclared = [name for name in names if name not in _declared(config_class)]
    return [name for name in undeclared if name not in _read_by_code(config_class)]


def old_rope_names(config_class: Any) -> dict[str, str]:
    """For each entry of `rope_parameters` that was once a field, that field's name."""
    if config_class.model_type.startswith("gpt_neox"):
        return {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
    if config_class.model_type == "modernbert-decoder":
        return {"rope_theta": "global_rope_theta"}
    return {"rope_theta": "rope_theta", "partial_rotary_factor": "partial_rotary_factor"}


def _fields(config_class: Any) -> set[str]:
    fields = {field.name for field in dataclasses.fields(config_class)}
    # The user's class may name its settings in `__init__`, or as attributes without a type.
    for cls in config_class.__mro__:
        if issubclass(cls, transformers.PreTrainedConfig) and not _is_theirs(cls):
            fields |= inspect.signature(cls.__init__).parameters.keys() - {"self", "args", "kwargs"}
            fields |= {name for name, value in vars(cls).items() if isinstance(value, int | float) and name[0] != "_"}
    return fields


@cache
def _declared(config_class: Any) -> set[str]:
    fields = _fields(config_class)
    aliases = config_class.attribute_map
    # Older names that transformers still folds into `rope_parameters`.
    rope = {"rope_scaling", *old_rope_names(config_class).values()}
    # transformers has no balancing loss for this family, and raynpu has.
    if config_class.model_type == "deepseek_v3":
        fields.add("router_aux_loss_coef")
    return fields | {*aliases, *aliases.values()} | (rope if "rope_parameters" in fields else set())


@cache
def _read_by_code(config_class: Any) -> set[str]:
    """A family's code also reads settings that its config does not declare, such as Qwen3-MoE's `head_dim`."""
    # Of the user's classes, those that they derive from: a notebook's cell has no source file.
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    their_config, their_model = (next(filter(_is_theirs, cls.__mro__)) for cls in (config_class, model_class))
    names = set(re.findall(r"""kwargs\.(?:pop|get)\(\s*["'](\w+)""", inspect.getsource(their_config)))
    modeling = sys.modules[their_model.__module__]
    return names | set(re.findall(r"""getattr\(\s*(?:self\.)?config,\s*["'](\w+)""", inspect.getsource(modeling)))


def stated_length(model: ModelConfig) -> int | None:
    """Returns the longest context that the model takes, if its config states one."""
    given = model.extra_config | model.config
    length = given.get(
        field_for(class_of(model.family), "max_position_embeddings"), given.get("max_position_embeddings")
    )
    return length if type(length) is int and length > 0 else None


def fixed_positions(model: dict[str, Any], seq_len: int) -> dict[str, int]:
    """What keeps a table of learned positions at its trained size, when `data.seq_len` changes."""
    if not _is_family(model.get("family")):
        return {}
    config_class = transformers.CONFIG_MAPPING[model["family"]]
    fields = _fields(config_class)
    name = config_class.attribute_map.get("max_position_embeddings", "max_position_embeddings")
    is_stated = {name, "max_position_embeddings"} & model.get("config", {}).keys()
    return {} if is_stated or "rope_parameters" in fields or name not in fields else {name: seq_len}


def check_lengthening(model: ModelConfig, config: Any) -> None:
    """A phase with a longer context raises the default length, which must not change the steps before it."""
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


def check_rotary_width(model: Any, layer_config: Any) -> None:
    frequencies = getattr(getattr(model.base_model, "rotary_emb", None), "inv_freq", None)
    if frequencies is not None:
        width = getattr(layer_config, "head_dim", None) or layer_config.hidden_size // layer_config.num_attention_heads
        if 2 * len(frequencies) > width:
            raise InputError(f"model.config gives heads of width {width}; rotary embedding needs an even width.")


def _defaults(sizes: dict[str, Any]) -> dict[str, Any]:
    for name, size in sizes.items():
        _check_count(name, size)
    width = sizes["hidden_size"]
    heads = sizes["num_attention_heads"]
    return sizes | {"intermediate_size": 4 * width, "num_key_value_heads": heads, "head_dim": width // heads}


def _check_count(name: str, value: Any) -> None:
    if type(value) is not int or not 0 < value <= (4096 if name == "num_hidden_layers" else 2**24):
        limit = "4,096" if name == "num_hidden_layers" else f"{2**24:,}"
        raise InputError(f"model.config.{name} must be a whole number from 1 to {limit}; it is {value!r}.")


def _check_sizes(sizes: dict[str, Any], given: dict[str, Any], tokenizer: Tokenizer, seq_len: int) -> None:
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
