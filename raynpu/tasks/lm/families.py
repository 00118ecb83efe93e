"""A transformers config from `model.family` and `model.config`, with small sizes where none are given."""

import dataclasses
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from raynpu.config.validation import nearest
from raynpu.errors import InputError
from raynpu.tasks.lm.schema import ModelConfig
from raynpu.tasks.lm.tokenizer import Tokenizer

VOCABULARY_MULTIPLE = 128
_SMALL = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
# Older names that transformers still folds into `rope_parameters`.
_ROPE_NAMES = {"gpt_neox": {"rotary_pct", "rotary_emb_base", "rope_scaling"}}
_USUAL_ROPE_NAMES = {"rope_theta", "rope_scaling", "partial_rotary_factor"}


def transformers_config(model: ModelConfig, tokenizer: Tokenizer, seq_len: int) -> Any:
    if model.family not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        hint = nearest(model.family.lower(), MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
        raise InputError(f"model.family={model.family} is not a causal language model that transformers has.{hint}")
    config_class = transformers.CONFIG_MAPPING[model.family]
    aliases = config_class.attribute_map
    fields = {field.name for field in dataclasses.fields(config_class)}
    if aliases.get("vocab_size", "vocab_size") not in fields:
        raise InputError(f"model.family={model.family} is not a plain text model. Try its text-only type.")
    rope = _ROPE_NAMES.get(model.family, _USUAL_ROPE_NAMES) if "rope_parameters" in fields else set()
    known = fields | aliases.keys() | rope
    for name in model.config.keys() - known:
        raise InputError(f"Unknown key model.config.{name} for the {model.family} family.{nearest(str(name), known)}")
    given = {aliases.get(name, name): value for name, value in model.config.items()}
    defaults = _defaults({name: given.get(aliases.get(name, name), size) for name, size in _SMALL.items()})
    defaults |= {
        "vocab_size": -(-tokenizer.size // VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE,
        "max_position_embeddings": seq_len,
        "bos_token_id": tokenizer.end_of_text,
        "eos_token_id": tokenizer.end_of_text,
        "pad_token_id": None,
    }
    values = {aliases.get(name, name): value for name, value in defaults.items() if aliases.get(name, name) in fields}
    _check_sizes({name: (values | given).get(aliases.get(name, name)) for name in defaults}, given, tokenizer, seq_len)
    try:
        config = config_class(**(values | given))
    except Exception as error:  # Its validators raise errors of their own kinds.
        raise InputError(f"model.config is not a valid {model.family}: {' '.join(str(error).split())}") from None
    if getattr(config, "output_router_logits", False):
        raise InputError("model.config.output_router_logits: a router's balancing loss is not supported.")
    return config


def fixed_positions(model: dict[str, Any], seq_len: int) -> dict[str, int]:
    """What keeps a table of learned positions at its trained size, when `data.seq_len` changes."""
    if model.get("family") not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return {}
    config_class = transformers.CONFIG_MAPPING[model["family"]]
    fields = {field.name for field in dataclasses.fields(config_class)}
    name = config_class.attribute_map.get("max_position_embeddings", "max_position_embeddings")
    is_stated = {name, "max_position_embeddings"} & model.get("config", {}).keys()
    return {} if is_stated or "rope_parameters" in fields or name not in fields else {name: seq_len}


def _defaults(sizes: dict[str, Any]) -> dict[str, Any]:
    for name, size in sizes.items():
        _check_count(name, size)
    width, heads = sizes["hidden_size"], sizes["num_attention_heads"]
    return sizes | {"intermediate_size": 4 * width, "num_key_value_heads": heads, "head_dim": width // heads}


def _check_count(name: str, value: Any) -> None:
    if type(value) is not int or not 0 < value <= (4096 if name == "num_hidden_layers" else 2**24):
        limit = "4,096" if name == "num_hidden_layers" else f"{2**24:,}"
        raise InputError(f"model.config.{name} must be a whole number from 1 to {limit}; it is {value!r}.")


def _check_sizes(sizes: dict[str, Any], given: dict[str, Any], tokenizer: Tokenizer, seq_len: int) -> None:
    width, heads = sizes["hidden_size"], sizes["num_attention_heads"]
    if width and heads and width % heads and "head_dim" not in given:
        raise InputError(f"model.config.num_attention_heads={heads} does not divide hidden_size={width}.")
    for name, value in sizes.items():
        if value is not None and not name.endswith("_token_id"):
            _check_count(name, value)
    if heads and heads % (sizes["num_key_value_heads"] or heads):
        groups = sizes["num_key_value_heads"]
        raise InputError(f"model.config.num_key_value_heads={groups} does not divide num_attention_heads={heads}.")
    if (sizes["vocab_size"] or 0) < tokenizer.size:
        raise InputError(f"model.config.vocab_size={sizes['vocab_size']} is below the tokenizer's {tokenizer.size}.")
    if (sizes["max_position_embeddings"] or seq_len) < seq_len:
        longest = sizes["max_position_embeddings"]
        raise InputError(f"model.config.max_position_embeddings={longest} is below data.seq_len={seq_len}.")
