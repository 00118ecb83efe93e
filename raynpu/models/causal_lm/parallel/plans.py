"""Decides where a transformers model is cut: into blocks for FSDP, and within its layers for tensor parallelism.

Tensor parallelism follows the family's own `base_model_tp_plan`, if that is sure to give one process's gradients.
"""

import copy
import math
import re

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from raynpu.errors import InputError
from raynpu.models.causal_lm import families, transformers_private
from raynpu.models.causal_lm.cost import layer_configs
from raynpu.models.causal_lm.parallel.layer_loop import LayerLoop
from raynpu.models.lora.weights import MATRIX_A, MATRIX_B

# For each style of transformers that divides a linear layer, the axis of the weight that it divides.
_AXES = {"colwise": 0, "colwise_gather_output": 0, "rowwise": 1, "rowwise_split_input": 1}
_SUMMED = "replicated_with_grad_allreduce"
# In their layers only attention mixes tokens, so they get sequence parallelism too.
_LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "qwen3_moe", "mixtral", "deepseek_v3")
_DIVIDED = ("num_attention_heads", "num_key_value_heads", "intermediate_size")


def blocks_of(model: PreTrainedModel) -> list[nn.Module]:
    """Returns the modules that FSDP shards separately: the layers and, unless tied, the embedding and the head."""
    kinds = transformers_private.block_class_names(model)
    layers = [module for module in model.modules() if type(module).__name__ in kinds]
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    is_tied = None in ends or not set(ends[0].parameters()).isdisjoint(ends[1].parameters())
    # Inner blocks come before those that hold them.
    return layers[::-1] if is_tied else [*layers[::-1], *ends]


def degrees(config: PreTrainedConfig) -> list[int]:
    """Returns the degrees of tensor parallelism that the model allows."""
    sizes, fault = _sizes_and_fault(config)
    return [1] if fault else _common_divisors(sizes)


def check_degree(config: PreTrainedConfig, degree: int) -> None:
    sizes, fault = _sizes_and_fault(config)
    if fault:
        raise InputError(
            f"engine.tensor_parallel={degree}: model.family={config.model_type} has no plan for it, so only 1 works: "
            f"{fault}. Among those that have one are gpt_neox, {', '.join(_LIKE_LLAMA)}."
        )
    if uneven := [f"{name}={size}" for name, size in sizes if size % degree]:
        raise InputError(
            f"engine.tensor_parallel={degree} does not divide {uneven[0]}. "
            f"This model allows {', '.join(map(str, _common_divisors(sizes)))}."
        )


def has_sequence_parallelism(config: PreTrainedConfig) -> bool:
    return config.model_type in _LIKE_LLAMA


def apply_tensor_parallel(model: PreTrainedModel, mesh: DeviceMesh) -> None:
    # torch's tensor parallelism takes a while to import.
    from torch.distributed.tensor.parallel import parallelize_module

    from raynpu.models.causal_lm.parallel import sequence_parallel
    from raynpu.models.causal_lm.parallel.styles import torch_style

    styles = _through_adapters(model.base_model, _styles(model.base_model))
    if has_sequence_parallelism(model.config):
        sequence_parallel.divide(model.base_model, styles, mesh)
        LayerLoop.of(model).tensor = mesh.get_group()
    else:
        plan = {name: torch_style(style) for name, style in styles.items()}
        parallelize_module(model.base_model, mesh, plan, src_data_rank=None)


def divided_parameters(base_model: PreTrainedModel) -> set[nn.Parameter]:
    """Returns the weights that tensor parallelism shards."""
    linears = [base_model.get_submodule(name) for name, style in _styles(base_model).items() if style in _AXES]
    return {linear.weight for linear in linears}


def _styles(base_model: PreTrainedModel) -> dict[str, str]:
    """Maps each module in the family's plan to its style. Embeddings are left to FSDP, which shards them anyway."""
    plan = base_model.config.base_model_tp_plan or {}
    styles = {}
    for name, module in base_model.named_modules():
        style = plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))
        # Like the other experts, a shared one works on each rank's own tokens.
        if style and not isinstance(module, nn.Embedding) and "shared_experts" not in name:
            styles[name] = style
    return styles


def _through_adapters(base_model: PreTrainedModel, styles: dict[str, str]) -> dict[str, str]:
    """Gives the style of each layer that LoRA has wrapped to its base layer, and to one of its adapter's matrices.

    That is the matrix with the divided axis. The other stays whole, so only values of the adapter's rank are exchanged.
    """
    moved = {}
    for name, style in styles.items():
        if style in _AXES and hasattr(base_model.get_submodule(name), "base_layer"):
            matrix = MATRIX_A if _AXES[style] else MATRIX_B
            moved[f"{name}.base_layer"] = style
            moved[name + matrix.removesuffix(".weight")] = style
        else:
            moved[name] = style
    return moved


def _sizes_and_fault(config: PreTrainedConfig) -> tuple[list[tuple[str, int]], str | None]:
    """Returns the named sizes that a degree must divide, and why the family's plan cannot be used, or None."""
    if not config.base_model_tp_plan or not families.is_causal_lm(type(config)):
        return [], "transformers gives it none"
    with torch.device("meta"), transformers_private.no_init_weights():
        base_model = AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=False).base_model
    styles = _styles(base_model)
    if fault := (_unknown_style if has_sequence_parallelism(config) else _fault_in_plan)(base_model, styles):
        return [], fault
    settings = [(name, getattr(layer, name, None)) for layer in layer_configs(config) for name in _DIVIDED]
    sizes = [(f"model.config.{name}", size) for name, size in settings if isinstance(size, int) and size]
    for name, style in styles.items():
        if style in _AXES:
            sizes.append((f"the width of {name}", base_model.get_submodule(name).weight.shape[_AXES[style]]))
    return sizes, None


def _unknown_style(base_model: PreTrainedModel, styles: dict[str, str]) -> str | None:
    """Returns why a plan cannot be used with sequence parallelism, or None.

    There every unsharded weight has its gradient all-reduced, which is also what DeepSeek's `mla_kv_a_proj` asks for.
    """
    for name, style in styles.items():
        is_linear = isinstance(base_model.get_submodule(name), nn.Linear)
        if is_linear and style not in ("colwise", "rowwise", "mla_kv_a_proj"):
            return f"raynpu lacks the style {style} for {name}"
    return None


def _fault_in_plan(base_model: PreTrainedModel, styles: dict[str, str]) -> str | None:
    """Returns why a plan cannot be used without sequence parallelism, or None."""
    parameters = dict(base_model.named_parameters())
    if stack := next((name for name, parameter in parameters.items() if parameter.ndim > 2), None):
        return f"{stack} holds experts or a convolution"
    if not styles or not all(name.startswith("layers.") for name in styles):
        return "transformers' plan divides no modules under `layers`, or others too"
    for name, style in styles.items():
        if style != _SUMMED and (style not in _AXES or type(base_model.get_submodule(name)) is not nn.Linear):
            return f"raynpu lacks the style {style} for {name}"
    # After a column-parallel layer each rank has its own part of the values, up to the end of that block.
    divided = tuple(name.rpartition(".")[0] + "." for name, style in styles.items() if style == "colwise")
    for name in parameters:
        if name.startswith(divided) and name.rpartition(".")[0] not in styles:
            return f"under transformers' plan each rank would get only a part of the gradient of {name}"
    return None


def _common_divisors(sizes: list[tuple[str, int]]) -> list[int]:
    common = math.gcd(*(size for _, size in sizes))
    return [degree for degree in range(1, common + 1) if common % degree == 0]
