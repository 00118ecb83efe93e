"""A packed batch against its documents run alone. As a program, this compares them on the emulated NPU."""

import copy
import json
import sys
from contextlib import ExitStack

import numpy as np
import torch

from raynpu.config.loading import load_config
from raynpu.data.text.packing import Packed
from raynpu.tasks import section_types
from raynpu.tasks.lm.task import LanguageModelTask
from tests.support.runs import TINY_LM, largest_difference

SIZES = {"num_attention_heads": 4, "initializer_range": 0.1}
GROUPED = SIZES | {"num_key_value_heads": 2}
WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 8}
TUNED = {
    "qwen3": GROUPED | WINDOW | {"use_sliding_window": True, "head_dim": 16},
    "qwen2": GROUPED | WINDOW | {"use_sliding_window": True, "tie_word_embeddings": True},
    "llama": GROUPED | {"rope_parameters": LLAMA_3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "mistral": GROUPED | {"sliding_window": 4},
    "gemma3_text": GROUPED | WINDOW | {"query_pre_attn_scalar": 5, "final_logit_softcapping": 3.0},
    "gpt_neox": SIZES,
    "gpt2": SIZES | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
}
HYBRID_SIZES = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "linear_num_key_heads": 2}
HYBRID_SIZES |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
# Where documents begin in each row of 16 tokens. Some are longer than the window, and some are one token.
STARTS = [[0, 9, 10], [0], [0, 2, 15]]


def masked(family, fields=None):
    config = TUNED.get(family, SIZES) | (fields or {})
    return [TINY_LM, {"model": {"family": family, "config": config}, "data.document_mask": True}]


def task_of(*layers, task_class=LanguageModelTask):
    return task_class(load_config(layers, section_types))


def packed_batch(task, starts=STARTS, length=16):
    rows = np.random.default_rng(0).integers(256, size=(len(starts), length + 1))
    return task.collate([Packed(row[:-1], row[1:], np.array(each)) for row, each in zip(rows, starts, strict=True)])


def logits_alone(model, batch):
    """Plain transformers, which gets one document at a time."""
    documents = batch["inputs"].flatten().tensor_split(batch["document_ends"][:-1].tolist())
    return torch.cat([model(input_ids=document[None], use_cache=False).logits[0] for document in documents])


def mean_loss(logits, batch):
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2), batch["targets"].flatten())


def loss_and_gradients(model, loss):
    loss.backward()
    return {name: parameter.grad.cpu() for name, parameter in model.named_parameters()} | {"loss": loss.detach().cpu()}


def difference_from_documents_alone(task, kernels, device="cpu", batch=None):
    """The largest, over the loss and all gradients; and the fused operators in use. `kernels` may be None."""
    model = task.build_model()
    batch = batch or packed_batch(task)
    torch.manual_seed(0)
    for parameter in model.parameters():
        # Norms and biases start at values that would hide a mistake.
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    reference = copy.deepcopy(model)
    expected = loss_and_gradients(reference, mean_loss(logits_alone(reference, batch), batch))
    if task.config.engine.activation_checkpointing:
        task.model_spec.checkpoint_activations(model)
    with ExitStack() as undo:
        names = task.model_spec.apply_kernels(model, kernels, undo) if kernels else []
        batch = {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in batch.items()}
        with task.forward_context(model.to(device), batch):
            loss = task.loss(model, batch)["tokens"] / batch["targets"].numel()
        return largest_difference(loss_and_gradients(model, loss), expected), names


def on_the_npu():
    from raynpu.accelerators.npu.device import Npu
    from raynpu.kernels.selection import select_kernels

    config = load_config([])
    found = {}
    kernels = select_kernels(config, Npu(0, config.npu), "fp32", sys.exit)
    for family, fields in (dict.fromkeys(TUNED) | {"qwen3_5_text": HYBRID_SIZES}).items():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            difference, _ = difference_from_documents_alone(task_of(*masked(family, fields)), kernels, "npu")
        found[family] = difference, sorted({event.name for event in profile.events() if "npu::npu_" in event.name})
    return found


if __name__ == "__main__":
    print(json.dumps(on_the_npu()))
