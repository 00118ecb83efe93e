"""Measures the `Anatomy`, the sizes that parallel plans go by, of a known family's model or of a mixture of experts."""

from typing import TypeGuard

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from raynpu.models.anatomy import Anatomy, LayerSize
from raynpu.models.causal_lm.cost import active_weights, layer_configs
from raynpu.models.causal_lm.fused.experts import choices_per_token, expert_stacks, projections_of, stock_modules
from raynpu.models.causal_lm.fused.linear_attention import activation_widths
from raynpu.models.causal_lm.parallel import plans

# The names that families give the linear layer at the end of a dense feed-forward block or of a shared expert.
_LAST_PROJECTIONS = ("down_proj", "dense_4h_to_h", "w2", "output_linear")


def anatomy_of(model: PreTrainedModel, has_sequence_parallelism: bool, may_divide_vocabulary: bool) -> Anatomy:
    config = layer_configs(model.config)[0]
    base = model.base_model
    width = config.hidden_size
    heads = config.num_attention_heads
    first = base.layers[0]
    head_width = getattr(config, "head_dim", None) or width // heads
    key_value_heads = getattr(config, "num_key_value_heads", None) or heads
    divided = plans.divided_parameters(base)
    stacks = expert_stacks(model)
    has_head_norms = any(name.endswith("q_norm") for name, _ in first.named_modules())
    return Anatomy(
        layers=tuple(_layer_size(layer, config, divided) for layer in base.layers),
        width=width,
        vocabulary=config.vocab_size,
        is_tied=model.get_input_embeddings().weight is model.get_output_embeddings().weight,
        heads=heads,
        key_value_heads=key_value_heads,
        query_width=getattr(config, "qk_head_dim", head_width),
        value_width=getattr(config, "v_head_dim", head_width),
        normalised=width * sum("norm" in name for name, _ in first.named_children()),
        normalised_by_heads=(heads + key_value_heads) * head_width * has_head_norms,
        is_gated=bool(stacks) or any(hasattr(module, "gate_proj") for module in first.modules()),
        experts=len(stacks[0]) if stacks else 0,
        choices=choices_per_token(config) if stacks else 0,
        has_sequence_parallelism=has_sequence_parallelism,
        may_divide_vocabulary=may_divide_vocabulary,
    )


def _layer_size(layer: nn.Module, config: PreTrainedConfig, divided: set[nn.Parameter]) -> LayerSize:
    mixtures = stock_modules(layer).values()
    in_stacks = sum(weight.numel() for experts in mixtures for weight in experts.parameters())
    in_divided = sum(weight.numel() for weight in layer.parameters() if weight in divided)
    dense = sum(part.in_features for name, part in layer.named_modules() if _ends_feed_forward(name, part))
    linear_kept, linear_recomputed = activation_widths(layer)
    return LayerSize(
        divided=in_divided,
        whole=sum(weight.numel() for weight in layer.parameters()) - in_divided - in_stacks,
        experts=in_stacks,
        active=active_weights(layer, config),
        dense_width=0 if mixtures else dense,
        expert_width=sum(projections_of(experts)["down_proj"].inputs for experts in mixtures),
        shared_width=dense if mixtures else 0,
        linear_kept=linear_kept,
        linear_recomputed=linear_recomputed,
    )


def _ends_feed_forward(name: str, module: nn.Module) -> TypeGuard[nn.Linear]:
    return isinstance(module, nn.Linear) and name.rpartition(".")[2] in _LAST_PROJECTIONS
