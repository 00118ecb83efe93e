"""Replaces the slow parts of a transformers model with fused operators that give the same results.

Any family can get the chunked loss. To give another family the other operators:

1. Add the name of its folder under `transformers/models/` to `_KNOWN_FAMILIES`.
2. Compare its modeling file with `_kernel_of`, which recognizes norms and gated feed-forward blocks, and with the
   `_with_*` functions, which replace them and `apply_rotary_pos_emb`. Another formula needs another such function.
   Any module with `variance_epsilon` is taken for Llama's norm, and the rotary tables are cast to the autocast dtype,
   so compare where the family casts too. A test in fp32 cannot show that.
3. Add it to `FAMILIES` in tests/unit/models/causal_lm/test_model.py and to `TUNED` in tests/support/lm/packed.py,
   which compare the loss and the gradients with transformers' own. Some tests may use its name as an unknown family.
4. A known family skips the trials of its logits and of document masks, and may use context and pipeline parallelism.
   So add it to `_WITH_KNOWN_LAYERS` in `../parallel/division.py`, to docs/families.md and docs/parallelism.md, and to
   `FAMILIES` in tests/support/lm/layouts.py, with a case in tests/unit/models/causal_lm/test_layouts.py.
5. If its tensor-parallel plan has only "colwise" and "rowwise", add it to `_LIKE_LLAMA` in `../parallel/plans.py`.

Experts need no entry: those of any family with transformers' experts interface get the grouped products.
"""

import logging
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from raynpu.kernels import plain
from raynpu.kernels.autocast import cast_like_autocast
from raynpu.kernels.interface import Kernels
from raynpu.models.causal_lm import transformers_private
from raynpu.models.causal_lm.fused import experts, linear_attention
from raynpu.models.causal_lm.fused.attention import WITHOUT_MASK, has_window, skip_needless_masks, takes_documents
from raynpu.models.causal_lm.fused.loss_head import LossHead
from raynpu.models.changes import has_hooks, is_library_code, runs_code_of

# Families whose attention, norms, rotary embedding and feed-forward block are known to have the forms assumed here.
_KNOWN_FAMILIES = (
    *("gpt_neox", "gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma3", "qwen3_moe", "mixtral", "deepseek_v3"),
    *linear_attention.FAMILIES,
)
# These multiply by 1 plus their weight.
_ZERO_CENTERED_NORMS = ("Gemma3RMSNorm", "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm", "Qwen3NextRMSNorm")
# For each gated kernel, the activations that it replaces.
_GATES = {"swiglu": experts.SILU_CLASSES, "geglu": (transformers_private.activation_class("gelu_pytorch_tanh"),)}
_TRANSFORMERS = "transformers."


def wanted_kernels(model: PreTrainedModel) -> set[str]:
    """Returns the names of the fused operators that `apply_kernels` may use in this model."""
    wanted = {"cross_entropy"}
    if is_known_family(model):
        wanted |= {"causal_attention", "varlen_attention", *(name for name, _ in _replaceable_parts(model))}
    if linear_attention.delta_layers(model):
        wanted |= set(linear_attention.KERNELS)
    if experts.grouped_forwards(model):
        wanted |= {*experts.KERNELS, "swiglu"}
    return wanted


def apply_kernels(
    model: PreTrainedModel, kernels: Kernels, undo: ExitStack, isolates_documents: bool = False
) -> list[str]:
    """Puts the kernels into the model, and returns the names of those it uses. The user's own code is left alone."""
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
        if transformers_private.attention_implementation(model.config) == "sdpa":
            skip_needless_masks(model, kernels)
        if takes_documents(model.base_model) and (isolates_documents or has_window(model.config)):
            applied.add("varlen_attention")
        skips_masks = transformers_private.attention_implementation(model.config) == WITHOUT_MASK
        # A CPU has no `varlen_attention`, and its causal attention does not count as a fused operator.
        if skips_masks and kernels.varlen_attention and not isolates_documents:
            applied.add("causal_attention")
        applied |= _apply_to_layers(model, kernels, undo)
        if "rotary" in applied and takes_documents(model.base_model):
            cast_shared_inputs_once(model.base_model, _family_module(model))
    applied |= linear_attention.apply_kernels(model, kernels)
    for forward in experts.grouped_forwards(model):
        forward.kernels = kernels
        applied |= {*experts.KERNELS, "swiglu"} if forward.is_swiglu else set(experts.KERNELS)
    return [name for name in kernels.names() if name in applied]


def skip_hub_kernel_routing(model: nn.Module) -> None:
    """Removes the wrappers that dispatch to kernels from the Hub, which an unchanged model does not use.

    They would keep recomputed layers from compiling.
    """
    for module in model.modules():
        if "forward" not in vars(module) and (forward := transformers_private.forward_without_hub_kernels(module)):
            module.forward = MethodType(forward, module)


def _family_module(model: PreTrainedModel) -> str:
    """Returns the name of the Python module that defines the base model's `forward`."""
    return str(type(model.base_model).forward.__module__)


def is_known_family(model: PreTrainedModel) -> bool:
    """Whether the model runs the code of one of `_KNOWN_FAMILIES`.

    It goes by the code, since a registered subclass has a model type of its own.
    """
    known = [transformers_private.modeling_module_name(family) for family in _KNOWN_FAMILIES]
    # Gemma 3's module also has the model that takes images.
    is_text_only = not model.config.sub_configs
    return _family_module(model) in known and is_text_only and runs_code_of(model.base_model, _TRANSFORMERS)


def _replaceable_parts(model: PreTrainedModel) -> list[tuple[str, Any]]:
    """Returns a kernel's name for each layer that it can replace, and "rotary" for the family's Python module."""
    family = _family_module(model)
    parts = [(name, module) for module in model.modules() if (name := _kernel_of(module, family))]
    rotary = getattr(sys.modules[family], "apply_rotary_pos_emb", None)
    return [*parts, ("rotary", sys.modules[family])] if rotary and is_library_code(rotary) else parts


def _apply_to_layers(model: PreTrainedModel, kernels: Kernels, undo: ExitStack) -> set[str]:
    """Replaces each part whose kernel the device has, and returns the names of those kernels."""
    applied = set()
    for name, part in _replaceable_parts(model):
        if not (kernel := getattr(kernels, name)):
            continue
        applied.add(name)
        if name == "rotary":
            undo.callback(setattr, part, "apply_rotary_pos_emb", part.apply_rotary_pos_emb)
            part.apply_rotary_pos_emb = _with_rotary(kernel, part.apply_rotary_pos_emb)
        elif name == "linear":
            part.forward = MethodType(_with_linear(kernel), part)
        elif name == "rms_norm":
            part.forward = MethodType(_with_norm(part, kernel, kernels), part)
        else:
            part.forward = MethodType(_with_gate(kernel), part)
    return applied


def _kernel_of(module: nn.Module, family: str) -> str | None:
    """Returns the name of the kernel that can replace an unchanged linear layer, norm or feed-forward block."""
    if type(module) is nn.Linear and runs_code_of(module, "torch."):
        return "linear"
    if not runs_code_of(module, family):
        return None
    is_rms_norm = hasattr(module, "variance_epsilon") or type(module).__name__ in _ZERO_CENTERED_NORMS
    return "rms_norm" if is_rms_norm else _gate_of(module)


def _gate_of(mlp: Any) -> str | None:
    """Returns the name of the kernel that can replace a gated feed-forward block's activation, or None."""
    if not hasattr(mlp, "gate_proj"):
        return None
    gate = next((name for name, activations in _GATES.items() if type(mlp.act_fn) in activations), None)
    return gate if gate and "forward" not in vars(mlp.act_fn) and not has_hooks(mlp.act_fn) else None


def _logit_transform(config: PreTrainedConfig) -> Callable[[Tensor], Tensor] | None:
    """Returns the scaling or soft cap that the config applies to the logits, or None."""
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if cap := getattr(config, "final_logit_softcapping", None):
        return lambda logits: torch.tanh(logits * (scale / cap)) * cap
    return None if scale == 1 else lambda logits: logits * scale


def _head_is_separable(model: PreTrainedModel, transform: Callable[[Tensor], Tensor] | None) -> bool:
    """Whether the model's logits are exactly `transform(head(base_model(tokens)))`. An unknown family is tried."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or model.base_model is model:
        return False
    # No trial could show that the user's own code leaves the logits alone at every step.
    if (
        not runs_code_of(model, _TRANSFORMERS)
        or not runs_code_of(head, "torch.")
        or has_hooks(model)
        or has_hooks(head)
    ):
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


def _call_with_stand_ins(module: nn.Module, inputs: dict[str, object]) -> ModelOutput:
    """Calls the module with views of one tensor as its parameters, since the real ones may have no values yet."""
    values = torch.linspace(-0.02, 0.03, max(parameter.numel() for parameter in module.parameters()))
    stand_ins = {name: values[: p.numel()].view(p.shape) for name, p in module.named_parameters()}
    return torch.func.functional_call(module, stand_ins, (), inputs)


def _with_linear(kernel: Callable[[Tensor, Tensor, Tensor | None], Tensor]) -> Callable[..., Tensor]:
    return lambda layer, hidden: kernel(hidden, layer.weight, layer.bias)


def _with_norm(
    norm: nn.Module, kernel: Callable[[Tensor, Tensor, float], Tensor], kernels: Kernels
) -> Callable[..., Tensor]:
    if type(norm).__name__ in _ZERO_CENTERED_NORMS:
        return _with_gemma_norm(kernel)
    if type(norm).__name__.endswith("RMSNormGated"):
        return _with_gated_norm(kernel, kernels.swiglu or plain.swiglu)
    return _with_rms_norm(kernel)


def _with_gated_norm(
    kernel: Callable[[Tensor, Tensor, float], Tensor], swiglu: Callable[[Tensor], Tensor]
) -> Callable[..., Tensor]:
    def forward(norm: Any, hidden: Tensor, gate: Tensor) -> Tensor:
        normed = kernel(hidden, norm.weight, norm.variance_epsilon)
        return swiglu(torch.cat([gate.to(hidden.dtype), normed.to(hidden.dtype)], dim=-1))

    return forward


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
        hidden = cast_to_autocast_dtype([mlp.gate_proj, mlp.up_proj], hidden)
        return mlp.down_proj(kernel(torch.cat([mlp.gate_proj(hidden), mlp.up_proj(hidden)], dim=-1)))

    return forward


def _with_rotary(
    kernel: Callable[[Tensor, Tensor, Tensor], Tensor], original: Callable[..., tuple[Tensor, Tensor]]
) -> Callable[..., tuple[Tensor, Tensor]]:
    def rotate(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        width = cos.shape[-1]
        if width == values.shape[-1]:
            return kernel(values, cos[:, None], sin[:, None])
        return torch.cat([kernel(values[..., :width], cos[:, None], sin[:, None]), values[..., width:]], dim=-1)

    def apply_rotary(
        query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *rest: object, **options: object
    ) -> tuple[Tensor, Tensor]:
        # A changed attention layer may have the heads on another axis.
        if rest or options or query.ndim != 4 or cos.ndim != 3:
            return original(query, key, cos, sin, *rest, **options)
        return rotate(query, cos, sin), rotate(key, cos, sin)

    return apply_rotary


def cast_to_autocast_dtype(layers: Iterable[nn.Module], hidden: Tensor) -> Tensor:
    """Casts an input that several layers share to the autocast dtype once, instead of once in each layer."""
    # A compiler merges the casts itself.
    if torch.compiler.is_compiling():
        return hidden
    # The user's own layer or hook may count on getting fp32.
    is_stock = all(is_library_code(type(layer).forward) and not has_hooks(layer) for layer in layers)
    return cast_like_autocast(hidden) if is_stock else hidden


def cast_shared_inputs_once(base_model: PreTrainedModel, family: str) -> None:
    """Adds hooks that cast attention's input and the rotary tables to the autocast dtype once.

    The attention must be the family's own.
    """
    for module in base_model.modules():
        if hasattr(module, "is_causal"):
            module.register_forward_pre_hook(_cast_hidden_states, with_kwargs=True)
        elif type(module).__name__.endswith("RotaryEmbedding") and runs_code_of(module, family):
            module.register_forward_hook(_cast_rotary_tables)


def _cast_hidden_states(
    attention: nn.Module, arguments: tuple[Tensor, ...], keywords: dict[str, Tensor]
) -> tuple[tuple[Tensor, ...], dict[str, Tensor]] | None:
    if torch.compiler.is_compiling() or "hidden_states" not in keywords or has_hooks(attention):
        return None
    return arguments, keywords | {
        "hidden_states": cast_to_autocast_dtype(attention.children(), keywords["hidden_states"])
    }


def _cast_rotary_tables(
    embedding: nn.Module, arguments: object, tables: tuple[Tensor, ...]
) -> tuple[Tensor, ...] | None:
    return None if torch.compiler.is_compiling() or has_hooks(embedding) else tuple(map(cast_like_autocast, tables))
