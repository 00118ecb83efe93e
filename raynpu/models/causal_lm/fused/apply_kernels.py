"""Replaces the slow parts of a transformers model with code that gives the same results."""

import logging
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from raynpu.kernels.autocast import as_under_autocast
from raynpu.kernels.interface import Kernels
from raynpu.models.causal_lm.fused import experts
from raynpu.models.causal_lm.fused.attention import WITHOUT_MASK, has_window, skip_needless_masks, takes_documents
from raynpu.models.causal_lm.fused.loss_head import LossHead
from raynpu.models.changes import has_hooks, is_library_code, runs_code_of

# Families whose attention, norms, rotary embedding and feed-forward block are known to have the forms assumed here.
_KNOWN_FAMILIES = ("gpt_neox", "gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma3", *experts.FAMILIES)
# For each gated kernel, the activations that it stands for.
_GATES = {"swiglu": (nn.SiLU, type(ACT2FN["silu"])), "geglu": (type(ACT2FN["gelu_pytorch_tanh"]),)}
_THEIRS = "transformers."


def wanted_kernels(model: Any) -> set[str]:
    """The names of the fused operators that `apply_kernels` may use in this model."""
    wanted = {"cross_entropy"}
    family = _family_module(model)
    if is_known_family(model):
        wanted |= {"linear", "causal_attention", "varlen_attention"}
        wanted |= {name for module in model.modules() if (name := _kernel_of(module, family))}
        if hasattr(sys.modules[family], "apply_rotary_pos_emb"):
            wanted.add("rotary")
    if experts.grouped_forwards(model):
        wanted |= {*experts.KERNELS, "swiglu"}
    return wanted


def apply_kernels(model: Any, kernels: Kernels, undo: ExitStack, isolates_documents: bool = False) -> list[str]:
    """Returns the names of the fused operators that the model now uses. The user's own code is left as it is."""
    transform = _logit_transform(model.config)
    applied = set()
    if _head_is_separable(model, transform):
        LossHead.convert(model.get_output_embeddings(), transform, kernels)
        applied.add("cross_entropy")
    else:
        logging.getLogger("raynpu").warning(
            "%s computes its logits in a way of its own, so the loss holds them whole.", model.config.model_type
        )
    if is_known_family(model):
        if model.config._attn_implementation == "sdpa":
            skip_needless_masks(model, kernels)
        if takes_documents(model.base_model) and (isolates_documents or has_window(model.config)):
            applied.add("varlen_attention")
        # A CPU's form is no fused operator.
        if model.config._attn_implementation == WITHOUT_MASK and kernels.varlen_attention and not isolates_documents:
            applied.add("causal_attention")
        applied |= _apply_to_layers(model, kernels, undo)
        if "rotary" in applied and takes_documents(model.base_model):
            narrow_shared_inputs(model.base_model, _family_module(model))
    for forward in experts.grouped_forwards(model):
        forward.kernels = kernels
        applied |= {*experts.KERNELS, "swiglu"} if forward.is_swiglu else set(experts.KERNELS)
    return [name for name in kernels.names() if name in applied]


def skip_hub_kernel_routing(model: nn.Module) -> None:
    """A stock model uses no kernels from the Hub. Routing to them would keep recomputed layers from compiling."""
    for module in model.modules():
        forward: Any = type(module).forward
        if "forward" not in vars(module) and getattr(forward, "__globals__", {}).get("__name__", "").startswith(
            "kernels."
        ):
            module.forward = MethodType(getattr(forward, "__wrapped__", forward), module)


def _family_module(model: Any) -> str:
    return str(type(model.base_model).forward.__module__)


def is_known_family(model: Any) -> bool:
    """By the code that runs, since a registered subclass has a model type of its own."""
    known = [f"transformers.models.{family}.modeling_{family}" for family in _KNOWN_FAMILIES]
    # Gemma 3's module also has the model that takes images.
    is_text_only = not model.config.sub_configs
    return _family_module(model) in known and is_text_only and runs_code_of(model.base_model, _THEIRS)


def _apply_to_layers(model: Any, kernels: Kernels, undo: ExitStack) -> set[str]:
    applied = set()
    family = _family_module(model)
    for module in model.modules():
        if kernels.linear and type(module) is nn.Linear and runs_code_of(module, "torch."):
            module.forward = MethodType(_with_linear(kernels.linear), module)  # type: ignore[method-assign]
            applied.add("linear")
        elif (name := _kernel_of(module, family)) and (kernel := getattr(kernels, name)):
            with_norm = _with_rms_norm if hasattr(module, "variance_epsilon") else _with_gemma_norm
            module.forward = MethodType(with_norm(kernel) if name == "rms_norm" else _with_gate(kernel), module)
            applied.add(name)
    source: Any = sys.modules[family]
    original = getattr(source, "apply_rotary_pos_emb", None)
    if kernels.rotary and original and is_library_code(original):
        undo.callback(setattr, source, "apply_rotary_pos_emb", original)
        source.apply_rotary_pos_emb = _with_rotary(kernels.rotary, original)
        applied.add("rotary")
    return applied


def _kernel_of(module: nn.Module, family: str) -> str | None:
    """The name of the kernel that stands for one of the family's own norms or feed-forward blocks."""
    if not runs_code_of(module, family):
        return None
    is_rms_norm = hasattr(module, "variance_epsilon") or type(module).__name__ == "Gemma3RMSNorm"
    return "rms_norm" if is_rms_norm else _gate_of(module)


def _gate_of(mlp: Any) -> str | None:
    """The name of the kernel that stands for a gated feed-forward block's activation."""
    if not hasattr(mlp, "gate_proj"):
        return None
    gate = next((name for name, activations in _GATES.items() if type(mlp.act_fn) in activations), None)
    return gate if gate and "forward" not in vars(mlp.act_fn) and not has_hooks(mlp.act_fn) else None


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
    # No trial could show that the user's own code leaves the logits alone at every step.
    if not runs_code_of(model, _THEIRS) or not runs_code_of(head, "torch.") or has_hooks(model) or has_hooks(head):
        return False
    if is_known_family(model):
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


def _with_gemma_norm(kernel: Callable[[Tensor, Tensor, float], Tensor]) -> Callable[..., Tensor]:
    # Ascend's own operator for this has no backward pass. In half precision, adding 1 would round the weight away.
    return lambda norm, hidden: kernel(hidden.float(), 1 + norm.weight.float(), norm.eps).to(hidden.dtype)


def _with_gate(kernel: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def forward(mlp: Any, hidden: Tensor) -> Tensor:
        # A callback may add a hook to the activation at any time.
        if has_hooks(mlp.act_fn):
            return type(mlp).forward(mlp, hidden)
        hidden = narrowed_for([mlp.gate_proj, mlp.up_proj], hidden)
        return mlp.down_proj(kernel(torch.cat([mlp.gate_proj(hidden), mlp.up_proj(hidden)], dim=-1)))

    return forward


def _with_rotary(
    kernel: Callable[[Tensor, Tensor, Tensor], Tensor], original: Any
) -> Callable[..., tuple[Tensor, Tensor]]:
    def rotate(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        width = cos.shape[-1]
        if width == values.shape[-1]:
            return kernel(values, cos[:, None], sin[:, None])
        return torch.cat([kernel(values[..., :width], cos[:, None], sin[:, None]), values[..., width:]], dim=-1)

    def apply_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *rest: Any, **options: Any) -> Any:
        # A changed attention layer may have the heads on another axis.
        if rest or options or query.ndim != 4 or cos.ndim != 3:
            return original(query, key, cos, sin, *rest, **options)
        return rotate(query, cos, sin), rotate(key, cos, sin)

    return apply_rotary


def narrowed_for(layers: Iterable[nn.Module], hidden: Tensor) -> Tensor:
    """The user's own layer or hook may count on getting fp32. A compiler merges the casts itself."""
    if torch.compiler.is_compiling():
        return hidden
    is_stock = all(is_library_code(type(layer).forward) and not has_hooks(layer) for layer in layers)
    return as_under_autocast(hidden) if is_stock else hidden


def narrow_shared_inputs(base_model: Any, family: str) -> None:
    """Attention's input, and the rotary tables, which every layer reads. The attention must be the family's own."""
    for module in base_model.modules():
        if hasattr(module, "is_causal"):
            module.register_forward_pre_hook(_narrow_hidden_states, with_kwargs=True)
        elif type(module).__name__.endswith("RotaryEmbedding") and runs_code_of(module, family):
            module.register_forward_hook(_narrow_tables)


def _narrow_hidden_states(attention: nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or "hidden_states" not in keywords or has_hooks(attention):
        return None
    return arguments, keywords | {"hidden_states": narrowed_for(attention.children(), keywords["hidden_states"])}


def _narrow_tables(embedding: nn.Module, arguments: Any, tables: tuple[Tensor, ...]) -> Any:
    return None if torch.compiler.is_compiling() or has_hooks(embedding) else tuple(map(as_under_autocast, tables))
