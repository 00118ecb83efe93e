"""Measures the `Anatomy`, the sizes that parallel plans go by, of a model whose family's layers raynpu knows."""

from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from raynpu.models.anatomy import Anatomy, LayerSize
from raynpu.models.causal_lm.cost import active_weights
from raynpu.models.causal_lm.fused.experts import expert_stacks
from raynpu.models.causal_lm.parallel import plans


def anatomy_of(model: PreTrainedModel, has_sequence_parallelism: bool, may_divide_vocabulary: bool) -> Anatomy:
    config = model.config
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
        is_gated=bool(stacks) or hasattr(first.mlp, "gate_proj"),
        experts=len(stacks[0]) if stacks else 0,
        choices=config.num_experts_per_tok if stacks else 0,
        has_sequence_parallelism=has_sequence_parallelism,
        may_divide_vocabulary=may_divide_vocabulary,
    )


def _layer_size(layer: Any, config: PreTrainedConfig, divided: set[nn.Parameter]) -> LayerSize:
    stacks = expert_stacks(layer)
    in_stacks = sum(stack.numel() for stack in stacks)
    in_divided = sum(weight.numel() for weight in layer.parameters() if weight in divided)
    return LayerSize(
        divided=in_divided,
        whole=sum(weight.numel() for weight in layer.parameters()) - in_divided - in_stacks,
        experts=in_stacks,
        active=active_weights(layer, config),
        dense_width=0 if stacks else config.intermediate_size,
        expert_width=layer.mlp.experts.intermediate_dim if stacks else 0,
        shared_width=layer.mlp.shared_experts.intermediate_size if hasattr(layer.mlp, "shared_experts") else 0,
    )
