"""Estimates the FLOPs and activations of one sample, for the plan and for MFU."""

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from raynpu.models.causal_lm.fused.experts import expert_stacks
from raynpu.models.causal_lm.fused.linear_attention import delta_layers
from raynpu.models.spec import SampleCost


def sample_cost(meta_model: PreTrainedModel, tokens: int) -> SampleCost:
    if not getattr(meta_model.config, "num_hidden_layers", None):
        # The model has several stacks of layers, which see different numbers of tokens.
        return SampleCost(tokens)
    layers = layer_configs(meta_model.config)
    width = layers[0].hidden_size
    inner = getattr(layers[0], "intermediate_size", None)
    kinds = getattr(meta_model.config, "layer_types", None) or ["attention"] * len(layers)
    attended = sum(
        _keys_seen(layer, kind, tokens) * _attention_width(layer, kind)
        for layer, kind in zip(layers, kinds, strict=False)
    )
    # The delta rule reads a head's state for the key, adds to it, and reads it for the query.
    attended += sum(3 * layer.num_v_heads * layer.head_k_dim * layer.head_v_dim for layer in delta_layers(meta_model))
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


def active_weights(part: nn.Module, config: PreTrainedConfig, only_trainable: bool = False) -> int:
    """Counts the weights that one token is multiplied by. Of the experts, only those that it chooses count."""
    stacks = set(expert_stacks(part))
    chosen = getattr(config, "num_experts_per_tok", None) or 0
    return sum(
        weight[0].numel() * chosen if weight in stacks else weight.numel()
        for module in part.modules()
        for weight in module.parameters(recurse=False)
        if weight.ndim > 1 and not isinstance(module, nn.Embedding) and (weight.requires_grad or not only_trainable)
    )


def _has_only_known_products(model: nn.Module, config: PreTrainedConfig) -> bool:
    """Whether every weight is a matrix that each token passes, or a stack of experts with a known top-k."""
    stacks = expert_stacks(model) if getattr(config, "num_experts_per_tok", None) else []
    has_experts = any("experts" in name.split(".") for name, _ in model.named_parameters())
    # A gated DeltaNet layer has one convolution, whose every weight each token passes.
    known = len(stacks) + len(delta_layers(model))
    return has_experts == bool(stacks) and sum(weight.ndim > 2 for weight in model.parameters()) == known


def layer_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """Returns a config for each layer. Some families have sizes by layer, and raise if asked for one size for all."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * max(getattr(config, "num_hidden_layers", 1), 1)


def _keys_seen(config: PreTrainedConfig, kind: str, tokens: int) -> int:
    """Returns how many keys a query attends to."""
    # Mistral and Mixtral have no `layer_types`, and use their window in every layer.
    has_window = kind == "sliding_attention" or config.model_type in ("mistral", "mixtral")
    return min(tokens, config.sliding_window or tokens) if has_window else tokens


def _attention_width(config: PreTrainedConfig, kind: str) -> int:
    """Returns the size of one token's key and value, summed over the query heads."""
    heads = getattr(config, "num_attention_heads", None)
    if not heads or "attention" not in kind or "linear" in kind:
        return 0
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int(heads * sum(getattr(config, name, None) or width for name in ("qk_head_dim", "v_head_dim")))
