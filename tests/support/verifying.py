"""Models and faults for `raynpu verify`, in a process that is on the emulated NPU."""

import os
from functools import cache
from typing import NamedTuple
from unittest import mock

from raynpu.accelerators.choice import accelerator_class
from raynpu.config.loading import load_config
from raynpu.config.schema import NpuConfig
from raynpu.diagnostics.families import family_config, family_fields
from raynpu.tasks import section_types
from raynpu.verification.step import Request, verify_step

SEGMENTER = {
    "task": "segmentation",
    "model": {"arch": "unet", "encoder": "test_resnet", "pretrained": False},
    "data": {"layout": "shapes", "crop_size": 64},
    "train.batch_size": 2,
}
MODELS = [*family_fields(16), "segmenter"]


class Fault(NamedTuple):
    # The value of EMULATED_NPU_WRONG_OP, and a model that has the operator.
    variable: str
    model: str
    # The module, the pass and raynpu's name of the operator.
    expected: tuple[str, str, str]


_ATTENTION = "model.layers.{}.self_attn"
_EXPERTS = "model.layers.{}.mlp.experts"
# For each operator: a model, its name in raynpu, and the first module that each pass meets it in.
_OPERATORS = [
    ("npu_rms_norm", "llama", "rms_norm", "model.layers.0.input_layernorm", "model.norm"),
    ("npu_rotary_mul", "qwen3", "rotary", _ATTENTION.format(0), _ATTENTION.format(1)),
    ("npu_swiglu", "llama", "swiglu", "model.layers.0.mlp", "model.layers.1.mlp"),
    ("npu_geglu", "gemma3_text", "geglu", "model.layers.0.mlp", "model.layers.1.mlp"),
    ("npu_cross_entropy_loss", "qwen2", "cross_entropy", "lm_head", "lm_head"),
    ("npu_fusion_attention", "qwen3", "causal_attention", _ATTENTION.format(0), _ATTENTION.format(1)),
    ("npu_fusion_attention", "llama", "varlen_attention", _ATTENTION.format(0), _ATTENTION.format(1)),
    ("npu_moe_token_permute", "qwen3_moe", "permute", _EXPERTS.format(0), _EXPERTS.format(1)),
    ("npu_moe_token_unpermute", "mixtral", "unpermute", _EXPERTS.format(0), _EXPERTS.format(1)),
]
FAULTS = [
    *(Fault(op, model, (first, "forward", name)) for op, model, name, first, _ in _OPERATORS),
    *(Fault(f"{op}:backward", model, (last, "backward", name)) for op, model, name, _, last in _OPERATORS),
    # Its backward pass is two more calls of itself, so the emulated chip cannot spoil that pass alone.
    Fault("npu_grouped_matmul", "deepseek_v3", (_EXPERTS.format(1), "forward", "grouped_linear")),
]


@cache
def accelerator(kind, index=0):
    return accelerator_class(kind)(index, NpuConfig(jit_compile=False))


def verified(model, *layers, device="npu", against="cpu"):
    """`model` is one of `MODELS`, or a config."""
    if model in MODELS[:-1]:
        config = family_config(model, 16, *layers)
    else:
        config = load_config([SEGMENTER if model == "segmenter" else model, *layers], section_types)
    reference = accelerator("cpu") if against == "cpu" else accelerator(device, int(against == "device"))
    return verify_step(config, Request(against=against), accelerator(device), reference)


def wrongly(fault, precision, *layers, against="cpu"):
    with mock.patch.dict(os.environ, EMULATED_NPU_WRONG_OP=fault.variable):
        return verified(fault.model, {"engine.precision": precision}, *layers, against=against)


def blamed(difference):
    return difference and (difference["module"], difference["pass"], difference["operator"])
