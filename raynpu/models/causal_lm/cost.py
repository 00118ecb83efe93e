"""The operations and activations of one sample, for the plan and for MFU."""

from typing import Any

from torch import nn

from raynpu.models.causal_lm.fused.experts import stacks_of
from raynpu.models.spec import SampleCost


def sample_cost(meta_model: Any, tokens: int) -> SampleCost:
    if not getattr(meta_model.config, "num_hidden_layers", None):
        # It is several stacks of layers, which see different numbers of tokens.
        return SampleCost(tokens)
    layers = layer_configs(meta_model.config)
    width = layers[0].hidden_size
    inner = getattr(layers[0], "intermediate_size", None)
    kinds = getattr(meta_model.config, "layer_types", None) or ["attention"] * len(layers)
    attended = sum(
        _keys_seen(layer, kind, tokens) * _attention_width(layer, kind)
        for layer, kind in zip(layers, kinds, strict=False)
    )
    # Queries, keys, values, attention's result, and the feed-forward block's inner values.
    is_gated = any(hasattr(module, "gate_proj") for module in meta_model.modules())
    divided = 6 * width + (4 if is_gated else 2) * (max(inner) if isinstance(inner, list) else inner or 4 * width)
    # A product takes 2 operations for each weight or attended value, and as many for each operand's gradient.
    forward = 2 * tokens * (active_weights(meta_model, layers[0]) + attended)
    backward = forward + 2 * tokens * (active_weights(meta_model, layers[0], only_trainable=True) + attended)
    is_known = _has_only_known_products(meta_model, layers[0])
    return SampleCost(
        tokens=tokens,
        flops=forward + backward if is_known else None,
        forward_flops=forward if is_known else 0,
        layers=len(layers),
        layer_input=tokens * width,
        layer_kept=tokens * (4 * width + divided),
        layer_divided=tokens * divided,
        logits=tokens * getattr(meta_model.config, "vocab_size", 0),
    )


def active_weights(part: nn.Module, config: Any, only_trainable: bool = False) -> int:
    """The weights that a token is multiplied by. It passes only the experts that it chooses."""
    stacks = set(stacks_of(part))
    chosen = getattr(config, "num_experts_per_tok", None) or 0
    return sum(
        weight[0].numel() * chosen if weight in stacks else weight.numel()
        for module in part.modules()
        for weight in module.parameters(recurse=False)
        if weight.ndim > 1 and not isinstance(module, nn.Embedding) and (weight.requires_grad or not only_trainable)
    )


def _has_only_known_products(model: nn.Module, config: Any) -> bool:
    """Whether every weight is a matrix that each token passes, or a stack of experts of which it passes so many."""
    stacks = stacks_of(model) if getattr(config, "num_experts_per_tok", None) else []
    has_experts = any("experts" in name.split(".") for name, _ in model.named_parameters())
    return has_experts == bool(stacks) and sum(weight.ndim > 2 for weight in model.parameters()) == len(stacks)


def layer_configs(config: Any) -> list[Any]:
    """Some families give each layer sizes of its own, and refuse to name one for all."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * max(getattr(config, "num_hidden_layers", 1), 1)


def _keys_seen(config: Any, kind: str, tokens: int) -> int:
    """Mistral names no kinds of layer, and has its window in all of them."""
    has_window = kind == "sliding_attention" or config.model_type in ("mistral", "mixtral")
    return min(tokens, config.sliding_window or tokens) if has_window else tokens


def _attention_width(config: Any, kind: str) -> int:
    """The values in one token's keys and values, as all the heads see them."""
    heads = getattr(config, "num_attention_heads", None)
    if not heads or "attention" not in kind or "linear" in kind:
        return 0
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int(heads * sum(getattr(config, name, None) or width for name in ("qk_head_dim", "v_head_dim")))
