"""Small models that every layout can divide, and the comparison of a run with one plain process."""

import json
from functools import cache

import pytest

from raynpu.api import training_config
from tests.support.lm.reference_loop import plain_loop
from tests.support.runs import largest_difference

SIZES = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 2}
SIZES |= {"intermediate_size": 44, "initializer_range": 0.1}
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 12, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 6}
FAMILIES = {
    "qwen3_moe": SIZES | EXPERTS | {"num_experts": 8, "moe_intermediate_size": 12, "mlp_only_layers": [1]},
    "mixtral": SIZES | EXPERTS | {"num_local_experts": 4, "intermediate_size": 12, "sliding_window": 5},
    "deepseek_v3": SIZES
    | EXPERTS
    | LATENT
    | {"n_routed_experts": 8, "moe_intermediate_size": 12, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {"num_key_value_heads": 8},
    "gpt_oss": SIZES | EXPERTS | {"num_local_experts": 4, "intermediate_size": 12, "sliding_window": 5},
    "qwen3_5_moe_text": {name: SIZES[name] for name in SIZES if name != "intermediate_size"}
    | EXPERTS
    | {"num_experts": 8, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 12, "head_dim": 8}
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "qwen2": SIZES | {"tie_word_embeddings": True},
    "llama": SIZES | {"attention_bias": True, "mlp_bias": True, "vocab_size": 259},
    "gemma3_text": SIZES | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt_neox": {name: SIZES[name] for name in SIZES if name != "num_key_value_heads"} | {"rotary_pct": 0.5},
}
CLIP = 0.1
BETA = 0.9
# No degree divides the context, and neither the workers nor the micro-batch divide the batch.
RUN = {
    "data": {"train": "builtin://python-docs", "seq_len": 15},
    "train": {"steps": 10, "batch_size": 5, "micro_batch_size": 2, "grad_clip": CLIP},
    # A larger epsilon keeps Adam from blowing up the rounding in gradients that are truly zero.
    "optimizer": {"lr": 0.003, "weight_decay": 0, "eps": 1e-4, "betas": [BETA, 0.95]},
    "schedule.name": "constant",
    "checkpoint": {"every": 5, "at": [1, 2], "keep": None},
    "eval.max_samples": 7,
}
_AXES = {"tp": "tensor_parallel", "cp": "context_parallel", "ep": "expert_parallel", "pp": "pipeline_parallel"}


def model(family):
    return [RUN, {"model": {"family": family, "config": FAMILIES[family]}}]


def divided(**options):
    return {"engine": {"name": "fsdp", **{_AXES.get(name, name): value for name, value in options.items()}}}


def short_documents(folder):
    """The settings for a file whose documents begin and end anywhere in a sample."""
    path = folder / "documents.jsonl"
    texts = ["the quick brown fox jumps over a lazy dog"[n % 17 :][: 2 + n * 7 % 23] for n in range(200)]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return {"data": {"train": str(path), "document_mask": True}}


def reference_of(*layers):
    return _reference(json.dumps(layers))


@cache
def _reference(layers):
    return plain_loop(training_config(json.loads(layers)))


def gradients_of(run):
    """Of the first two steps, after clipping, from Adam's running mean of them."""
    first, second = (run.tensors(step, "optimizer/exp_avg/") for step in (1, 2))
    return {
        1: {name: mean / (1 - BETA) for name, mean in first.items()},
        2: {name: (mean - BETA * first[name]) / (1 - BETA) for name, mean in second.items()},
    }


def assert_follows(run, reference):
    assert min(reference.norms.values()) > CLIP
    for step, gradients in gradients_of(run).items():
        # Relative to the largest, since clipping has made them small.
        largest = max(float(gradient.abs().max()) for gradient in reference.gradients[step].values())
        assert largest_difference(gradients, reference.gradients[step]) < 1e-5 * largest
    assert run.curve("train/grad_norm") == pytest.approx(reference.norms, rel=1e-5)
    assert largest_difference(run.curve(), reference.losses) < 1e-5
    assert largest_difference(run.weights(), reference.weights) < 1e-5
