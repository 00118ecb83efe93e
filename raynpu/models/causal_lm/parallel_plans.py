"""Where a transformers model can be cut: into blocks for FSDP, and by heads and hidden units for tensor parallelism."""

import math
from typing import Any

from torch import nn

from raynpu.errors import InputError

# For each family: its attention module, its column-parallel layers, and its row-parallel ones.
# GPT-NeoX lays its fused weight out head by head, so a plain cut keeps each head's query, key and value together.
_NEOX = ("attention", ["attention.query_key_value", "mlp.dense_h_to_4h"], ["attention.dense", "mlp.dense_4h_to_h"])
_LLAMA = (
    "self_attn",
    ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"],
    ["self_attn.o_proj", "mlp.down_proj"],
)
_PLANS = {"gpt_neox": _NEOX, "llama": _LLAMA, "mistral": _LLAMA, "qwen2": _LLAMA}
_DIVIDED = ("num_attention_heads", "num_key_value_heads", "intermediate_size")


def blocks_of(model: Any) -> list[nn.Module]:
    kinds = model._no_split_modules or ()
    layers = [module for module in model.modules() if type(module).__name__ in kinds]
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    is_tied = None in ends or not set(ends[0].parameters()).isdisjoint(ends[1].parameters())
    # Inner blocks come before those that hold them.
    return layers[::-1] if is_tied else [*layers[::-1], *ends]


def degrees(config: Any) -> list[int]:
    """The degrees of tensor parallelism that the model allows."""
    common = math.gcd(*_sizes(config).values()) if config.model_type in _PLANS else 1
    return [degree for degree in range(1, common + 1) if common % degree == 0]


def check_degree(config: Any, degree: int) -> None:
    if degree in degrees(config):
        return
    if config.model_type not in _PLANS:
        raise InputError(
            f"engine.tensor_parallel={degree}: model.family={config.model_type} has no plan for it, so only 1 works. "
            f"These have one: {', '.join(_PLANS)}."
        )
    name, size = next((name, size) for name, size in _sizes(config).items() if size % degree)
    raise InputError(
        f"engine.tensor_parallel={degree} does not divide model.config.{name}={size}. "
        f"This model allows {', '.join(map(str, degrees(config)))}."
    )


def tensor_parallel_plan(model: Any) -> dict[str, Any]:
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel

    attention, column_parallel, row_parallel = _PLANS[model.config.model_type]
    plan: dict[str, Any] = dict.fromkeys(column_parallel, ColwiseParallel()) | dict.fromkeys(
        row_parallel, RowwiseParallel()
    )
    if len(column_parallel) > len(row_parallel):
        # Layers that share an input then add up its gradient before one reduction, instead of making one each.
        whole = Replicate()
        named: dict[str, Any] = {"hidden_states": whole}
        plan[attention] = PrepareModuleInput(input_kwarg_layouts=named, desired_input_kwarg_layouts=named)
        plan["mlp"] = PrepareModuleInput(input_layouts=whole, desired_input_layouts=whole)
    return {f"{model.base_model_prefix}.layers.*.{name}": style for name, style in plan.items()}


def _sizes(config: Any) -> dict[str, int]:
    return {name: getattr(config, name) for name in _DIVIDED if getattr(config, name, None)}
