"""Verifies a step of a small model of each tuned family, for the acceptance report."""

from collections.abc import Callable
from typing import Any

from raynpu.accelerators.base import Accelerator
from raynpu.accelerators.cpu import Cpu
from raynpu.config.layers import Layer, Tree
from raynpu.config.loading import load_config
from raynpu.config.schema import Config
from raynpu.diagnostics.results import FamilyVerdict
from raynpu.tasks import section_types
from raynpu.training.failures import text_of
from raynpu.verification.step import Request, verify_step

_WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.01}
# These families keep a row's documents apart here, so that both layouts of the fused attention are covered.
_PACKED = ("qwen2", "llama", "mixtral", "qwen3_5_text")


def family_fields(head_width: int) -> dict[str, Tree]:
    """Returns for each tuned family the `model.config` of two layers with two heads of that width."""
    width = 2 * head_width
    sizes = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": width**-0.5}
    grouped = sizes | {"num_key_value_heads": 1, "intermediate_size": 2 * width}
    own_heads = grouped | {"head_dim": head_width}
    experts = _EXPERTS | {"moe_intermediate_size": width}
    latent = {"kv_lora_rank": head_width, "q_lora_rank": head_width, "v_head_dim": head_width}
    latent |= {"qk_nope_head_dim": head_width // 2, "qk_rope_head_dim": head_width // 2, "num_key_value_heads": 2}
    groups = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    linear: Tree = {"linear_key_head_dim": head_width, "linear_value_head_dim": head_width}
    linear |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    linear |= {"layer_types": ["linear_attention", "full_attention"]}
    linear_with_experts = sizes | linear | experts | {"num_experts": 4, "shared_expert_intermediate_size": width}
    linear_with_experts |= {"num_key_value_heads": 1, "head_dim": head_width}
    return {
        "gpt_neox": sizes,
        "gpt2": sizes,
        "llama": grouped,
        "mistral": own_heads | {"sliding_window": 8},
        "qwen2": grouped | {"tie_word_embeddings": True},
        "qwen3": own_heads,
        "gemma3_text": own_heads | _WINDOW | {"query_pre_attn_scalar": head_width},
        "qwen3_5_text": own_heads | linear,
        "qwen3_5_moe_text": linear_with_experts,
        "qwen3_next": linear_with_experts,
        "qwen3_moe": own_heads | experts | {"num_experts": 4},
        "mixtral": own_heads | _EXPERTS | {"num_local_experts": 4},
        "deepseek_v3": grouped | experts | latent | groups,
    }


def family_config(family: str, head_width: int, *layers: Layer) -> Config:
    """Returns the config of a step on two rows, each twice as long as a head is wide."""
    model = {"family": family, "config": family_fields(head_width)[family]}
    data = {"train": "builtin://python-docs", "seq_len": 2 * head_width, "document_mask": family in _PACKED}
    step = {"model": model, "data": data, "train.batch_size": 2, "eval.enabled": False}
    return load_config([step, *layers], section_types)


def verify_families(
    job: Config, accelerator: Accelerator, is_fast: bool, on_progress: Callable[[str], None]
) -> list[FamilyVerdict]:
    """Compares each family with the CPU, in the device's usual precision. A slow device gets smaller models."""
    head_width = 128 if is_fast else 16
    kept = {"npu": job.plain()["npu"], "engine.disabled_kernels": job.engine.disabled_kernels}
    verdicts: list[FamilyVerdict] = []
    for family in family_fields(head_width):
        result: dict[str, Any] = {"agrees": False, "first_difference": None, "closest": []}
        fault = None
        try:
            config = family_config(family, head_width, kept)
            result = verify_step(config, Request(), accelerator, Cpu(0, job.npu), on_progress)
        except Exception as error:  # An operator that the device lacks is a finding too, and the others still count.
            fault = f"A step of {family} fails: {text_of(error)}"
        if first := result["first_difference"]:
            cause = f", in the fused {first['operator']}" if first["operator"] else ""
            fault = f"{family} differs from the CPU in the {first['pass']} pass of {first['module']}{cause}."
        verdicts.append(
            {
                "family": family,
                "precision": accelerator.default_precision(),
                "agrees": result["agrees"],
                "first_difference": first,
                "closest": next(iter(result["closest"]), None),
                "fault": fault,
            }
        )
    return verdicts
