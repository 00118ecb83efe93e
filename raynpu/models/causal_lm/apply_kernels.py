"""Replaces the slow parts of a transformers model with code that gives the same results."""

import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from raynpu.kernels.cpu import blocked_attention
from raynpu.kernels.interface import Kernels
from raynpu.models.causal_lm.chunked_loss import LossHead

# Families whose attention, norms, rotary embedding and feed-forward block are known to have the forms assumed here.
_KNOWN_FAMILIES = ("gpt_neox", "gpt2", "llama", "qwen2")
# transformers builds no mask for a name that it has no mask function for. Building one synchronises with the
# device, and causal SDPA without a mask is the form that reaches the fused kernel on CUDA and on Ascend.
_UNMASKED_SDPA = "raynpu_causal"


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
    if mask is None and not options["dropout"] and blocked_attention.is_worthwhile(query, key, value):
        return blocked_attention.attend(query, key, value, options["scaling"]).transpose(1, 2).contiguous(), None
    return sdpa_attention_forward(module, query, key, value, mask, **options)


AttentionInterface.register(_UNMASKED_SDPA, _attention)


def tune(model: Any, kernels: Kernels, undo: ExitStack) -> list[str]:
    """Returns the names of the kernels that the model now uses."""
    transform, applied = _logit_transform(model.config), set()
    if _head_is_separable(model, transform):
        LossHead.adopt(model.get_output_embeddings(), transform, kernels.cross_entropy)
        applied.add("cross_entropy")
    else:
        logging.getLogger("raynpu").warning(
            "%s computes its logits in a way of its own, so the loss holds them whole.", model.config.model_type
        )
    if model.config.model_type in _KNOWN_FAMILIES:
        applied |= _tune_layers(model, kernels, undo)
    return [name for name in kernels.names() if name in applied]


def _tune_layers(model: Any, kernels: Kernels, undo: ExitStack) -> set[str]:
    applied = set()
    if model.config._attn_implementation == "sdpa" and not getattr(model.config, "sliding_window", None):
        model.config._attn_implementation = _UNMASKED_SDPA
    for module in model.modules():
        if kernels.linear and type(module) is nn.Linear:
            module.forward = MethodType(_with_linear(kernels.linear), module)  # type: ignore[method-assign]
            applied.add("linear")
        elif kernels.rms_norm and type(module).__name__.endswith("RMSNorm"):
            module.forward = MethodType(_with_rms_norm(kernels.rms_norm), module)
            applied.add("rms_norm")
        elif kernels.swiglu and hasattr(module, "gate_proj") and model.config.hidden_act == "silu":
            module.forward = MethodType(_with_swiglu(kernels.swiglu), module)
            applied.add("swiglu")
    source: Any = sys.modules[type(model).__module__]
    if kernels.rotary and hasattr(source, "apply_rotary_pos_emb"):
        undo.callback(setattr, source, "apply_rotary_pos_emb", source.apply_rotary_pos_emb)
        source.apply_rotary_pos_emb = _with_rotary(kernels.rotary)
        applied.add("rotary")
    return applied


def _logit_transform(config: Any) -> Callable[[Tensor], Tensor] | None:
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if cap := getattr(config, "final_logit_softcapping", None):
        return lambda logits: torch.tanh(logits * (scale / cap)) * cap
    return None if scale == 1 else lambda logits: logits * scale


def _head_is_separable(model: Any, transform: Callable[[Tensor], Tensor] | None) -> bool:
    """Whether the model's logits are exactly `transform(head(body(tokens)))`, found by trying it."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or model.base_model is model:
        return False
    if model.config.model_type in _KNOWN_FAMILIES and "forward" not in vars(model):
        return True
    inputs = {"input_ids": torch.arange(2)[None], "use_cache": False}
    # A new model's logits are too small for a cap to show.
    large = torch.linspace(-100, 100, 2 * head.out_features).view(1, 2, -1)
    seen = []

    def replace_output(_: nn.Module, arguments: tuple[Tensor], output: Tensor) -> Tensor:
        seen.append(arguments[0])
        return large.clone()

    with torch.no_grad(), head.register_forward_hook(replace_output):
        logits = _call_with_stand_ins(model.eval(), inputs).logits
        hidden = _call_with_stand_ins(model.base_model, inputs)[0]
    model.train()
    expected = transform(large) if transform else large
    return all(
        got.shape == wanted.shape and torch.allclose(got, wanted, rtol=1e-4, atol=1e-5)
        for got, wanted in ((logits, expected), (seen[0] if seen else large, hidden))
    )


def _call_with_stand_ins(module: nn.Module, inputs: dict[str, Any]) -> Any:
    """The parameters may have no values yet, so views of one tensor stand in for them all."""
    values = torch.linspace(-0.02, 0.03, max(parameter.numel() for parameter in module.parameters()))
    stand_ins = {name: values[: p.numel()].view(p.shape) for name, p in module.named_parameters()}
    return torch.func.functional_call(module, stand_ins, (), inputs)


def _with_linear(kernel: Callable[[Tensor, Tensor, Tensor | None], Tensor]) -> Callable[..., Tensor]:
    return lambda layer, hidden: kernel(hidden, layer.weight, layer.bias)


def _with_rms_norm(kernel: Callable[[Tensor, Tensor, float], Tensor]) -> Callable[..., Tensor]:
    return lambda norm, hidden: kernel(hidden, norm.weight, norm.variance_epsilon)


def _with_swiglu(kernel: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda mlp, hidden: mlp.down_proj(kernel(mlp.gate_proj(hidden), mlp.up_proj(hidden)))


def _with_rotary(kernel: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def rotate(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        width = cos.shape[-1]
        if width == values.shape[-1]:
            return kernel(values, cos[:, None], sin[:, None])
        return torch.cat([kernel(values[..., :width], cos[:, None], sin[:, None]), values[..., width:]], dim=-1)

    return lambda query, key, cos, sin: (rotate(query, cos, sin), rotate(key, cos, sin))
