"""Converts a GPT-NeoX model's arguments to the transformers family that computes the same function."""

from raynpu.config.layers import Tree
from raynpu.errors import InputError
from raynpu.importers.neox.arguments import Arguments

_PLAIN = {"gelu": "gelu", "relu": "relu", "swish": "silu", "silu": "silu", "mish": "mish"}
_GATED = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}
# GPT-2's tokenizer, and GPT-NeoX-20B's, which Pythia uses.
_USUAL_VOCABULARIES = {"gpt2bpetokenizer": 50257, "hfgpt2tokenizer": 50257, "hftokenizer": 50277}


def model_settings(neox: Arguments, overrides: Tree, notes: list[str]) -> Tree:
    """Returns the `model` section. The position embedding and the activation decide the family."""
    kinds = {kind for pattern, _ in neox.attention_config or [] for kind in pattern}
    if others := sorted(kinds - {"flash", "global"}):
        raise InputError(f"attention_config has {others[0]} layers, and raynpu builds full attention only.")
    if kinds:
        notes.append("Ignored attention_config: flash and global attention compute the same.")
    if neox.pos_emb not in ("rotary", "learned"):
        raise InputError(f"pos_emb={neox.pos_emb} has no counterpart; raynpu converts rotary and learned.")
    if neox.activation not in _PLAIN | _GATED:
        raise InputError(f"activation={neox.activation} has no counterpart; these do: {', '.join(_PLAIN | _GATED)}.")
    if neox.pos_emb == "learned":
        family = "gpt2"
    elif neox.activation in _GATED:
        family = "llama"
    else:
        family = "gpt_neox"
    if overrides.get("model.family", family) != family:
        raise InputError(f"This config is of the {family} family, so model.family cannot be changed in converting it.")
    shared = {
        "hidden_size": neox.hidden_size,
        "num_hidden_layers": neox.num_layers,
        "num_attention_heads": neox.num_attention_heads,
        "max_position_embeddings": neox.max_position_embeddings,
        "vocab_size": _vocabulary(neox, overrides, notes),
        "tie_word_embeddings": not neox.no_weight_tying,
        "initializer_range": neox.init_method_std,
    }
    own = {"gpt2": _gpt2, "llama": _llama, "gpt_neox": _gpt_neox}[family](neox, notes)
    schemes = {"init": neox.init_method, "output_init": neox.output_layer_init_method}
    return {"model": {"family": family, "config": shared | own, **schemes}}


def _gpt_neox(neox: Arguments, notes: list[str]) -> Tree:
    _require(neox, "gpt_neox", **_gpt_requirements(neox))
    return {
        "intermediate_size": _intermediate_size(neox),
        "hidden_act": _activation(neox, notes),
        "rotary_pct": neox.rotary_pct,
        "rotary_emb_base": neox.rotary_emb_base,
        "use_parallel_residual": neox.gpt_j_residual,
        "layer_norm_eps": neox.layernorm_epsilon,
        "attention_bias": neox.use_bias_in_attn_linear,
        "attention_dropout": neox.attention_dropout,
        "hidden_dropout": neox.hidden_dropout,
    }


def _gpt2(neox: Arguments, notes: list[str]) -> Tree:
    _require(
        neox,
        "gpt2",
        **_gpt_requirements(neox),
        gpt_j_residual=[False],
        use_bias_in_attn_linear=[True],
        activation=[*_PLAIN],
    )
    return {
        "n_inner": _intermediate_size(neox),
        "activation_function": _activation(neox, notes),
        "layer_norm_epsilon": neox.layernorm_epsilon,
        "attn_pdrop": neox.attention_dropout,
        "resid_pdrop": neox.hidden_dropout,
        "embd_pdrop": neox.hidden_dropout,
    }


def _llama(neox: Arguments, notes: list[str]) -> Tree:
    _require(neox, "llama", norm=["rmsnorm", "te_rmsnorm"], rotary_pct=[1], gpt_j_residual=[False], hidden_dropout=[0])
    if "use_bias_in_mlp" not in neox.model_fields_set:
        notes.append("NeoX's feed-forward layers have biases by default. Meta's Llama has model.config.mlp_bias=false.")
    return {
        "intermediate_size": _intermediate_size(neox),
        "hidden_act": _GATED[neox.activation],
        "num_key_value_heads": neox.num_kv_heads,
        "rope_theta": neox.rotary_emb_base,
        "rms_norm_eps": neox.rms_norm_epsilon,
        "attention_bias": neox.use_bias_in_attn_linear,
        "mlp_bias": neox.use_bias_in_mlp,
        "attention_dropout": neox.attention_dropout,
    }


def _gpt_requirements(neox: Arguments) -> dict[str, list[object]]:
    """Returns the argument values that both gpt2 and gpt_neox require."""
    return {
        "norm": ["layernorm", "te_layernorm"],
        "num_kv_heads": [neox.num_attention_heads, None],
        "use_bias_in_mlp": [True],
        "use_bias_in_norms": [True],
    }


def _require(neox: Arguments, family: str, **allowed: list[object]) -> None:
    """Raises InputError if an argument has a value that is not among those `allowed` for the family."""
    for name, values in allowed.items():
        if getattr(neox, name) not in values:
            raise InputError(
                f"{name}={getattr(neox, name)} has no counterpart: pos_emb={neox.pos_emb} with "
                f"activation={neox.activation} is transformers' {family}, which has {name}={values[0]}."
            )


def _intermediate_size(neox: Arguments) -> int:
    width = neox.intermediate_size or int(neox.expansion_factor * neox.hidden_size)
    # NeoX takes two thirds of a gated width, and shares that between the gate and the value.
    return _rounded_up(width // 3 if neox.activation in _GATED else width, neox.mlp_multiple_of)


def _activation(neox: Arguments, notes: list[str]) -> str:
    if neox.activation != "gelu" or not neox.bias_gelu_fusion:
        return _PLAIN[neox.activation]
    notes.append("bias_gelu_fusion computes GELU's tanh form, so the activation is gelu_pytorch_tanh.")
    return "gelu_pytorch_tanh"


def _vocabulary(neox: Arguments, overrides: Tree, notes: list[str]) -> int | None:
    """Returns the padded vocabulary size, or None to leave it to the tokenizer or the user's override."""
    if "model.config.vocab_size" in overrides:
        return None
    usual = _USUAL_VOCABULARIES.get(neox.tokenizer_type.lower())
    if neox.vocab_file or "data.tokenizer" in overrides or usual is None:
        if neox.make_vocab_size_divisible_by != 128:
            notes.append("Ignored make_vocab_size_divisible_by: raynpu pads to 128, or to model.config.vocab_size.")
        return None
    notes.append(f"No tokenizer file is named, so the vocabulary is {neox.tokenizer_type}'s usual {usual:,}, padded.")
    return _rounded_up(usual, neox.make_vocab_size_divisible_by * neox.model_parallel_size)


def _rounded_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
