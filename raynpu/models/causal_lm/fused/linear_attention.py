"""Runs the gated DeltaNet layers of Qwen3.5 and Qwen3-Next within each document, and with raynpu's kernels.

Such a layer hands its keywords on to two functions of its family's module: the convolution and the delta rule. Those
are wrapped for the life of the process, since a layer may be recomputed at any time. A call that has neither of the
keywords below, or that has a cache, still runs transformers' own function.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raynpu.kernels import plain
from raynpu.kernels.interface import Kernels
from raynpu.kernels.varlen import Ends
from raynpu.models.causal_lm import transformers_private
from raynpu.models.changes import is_library_code

# The names of their folders in transformers.
FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
KERNELS = ("short_convolution", "gated_delta_rule")
# The keyword of a model's call that brings `Restarts` to each layer, and that of a layer's call with the `Kernels`.
RESTARTS = "raynpu_restarts"
_KERNELS = "raynpu_kernels"
# What the plain delta rule saves as it is recomputed, for each value of a token, at a head width of 128.
_RECOMPUTED_PER_VALUE = 20
_MODULES = tuple(map(transformers_private.modeling_module_name, FAMILIES))


class Restarts:
    """Where a packed batch's documents begin, on the device and on the host."""

    def __init__(self, positions: Tensor | None, ends: Ends | None) -> None:
        self.positions = positions
        self.ends = ends


_ONE_DOCUMENT_A_ROW = Restarts(None, None)


def delta_layers(model: nn.Module) -> list[Any]:
    """Returns the gated DeltaNet layers of the known families."""
    kinds = ((module, type(module)) for module in model.modules())
    return [module for module, kind in kinds if kind.__module__ in _MODULES and kind.__name__.endswith("GatedDeltaNet")]


def activation_widths(block: nn.Module) -> tuple[int, int]:
    """Returns how many values a block's linear attention keeps of a token, and how many its backward pass adds."""
    layers = delta_layers(block)
    # The convolution's input and result; then the delta rule's result, the gate's two halves, and its result.
    kept = sum(2 * layer.conv_dim + 4 * layer.value_dim for layer in layers)
    return kept, sum(_RECOMPUTED_PER_VALUE * layer.value_dim for layer in layers)


def take_restarts(model: nn.Module) -> bool:
    """Has the model's gated DeltaNet layers heed the keyword `RESTARTS`. Returns whether it has any."""
    families = {sys.modules[type(layer).__module__] for layer in delta_layers(model)}
    for family in families:
        for name, replacement in _REPLACEMENTS.items():
            original = getattr(family, name)
            # A function that the user has patched stays, and is then tried for leaks.
            if getattr(original, "func", None) is not replacement and is_library_code(original):
                setattr(family, name, partial(replacement, original))
    return bool(families)


def apply_kernels(model: nn.Module, kernels: Kernels) -> set[str]:
    """Gives the layers the kernels, or raynpu's plain forms for those that are missing. Returns the kernels' names.

    transformers would use flash-linear-attention unchecked, and else a solver that an NPU has no fast form of.
    """
    if not take_restarts(model):
        return set()
    for layer in delta_layers(model):
        layer.register_forward_pre_hook(partial(_add_kernels, kernels), with_kwargs=True)
    return {name for name in KERNELS if getattr(kernels, name)}


def _add_kernels(
    kernels: Kernels, layer: nn.Module, arguments: tuple[Tensor, ...], keywords: dict[str, object]
) -> tuple[tuple[Tensor, ...], dict[str, object]]:
    return arguments, keywords | {_KERNELS: kernels}


def _kernel(name: str, options: dict[str, Any]) -> Callable[..., Tensor]:
    """Returns an operator's kernel or plain form, bound to the call's documents."""
    restarts = options.get(RESTARTS, _ONE_DOCUMENT_A_ROW)
    form = getattr(options.get(_KERNELS), name, None) or getattr(plain, name)
    return partial(form, positions=restarts.positions, ends=restarts.ends)


def _is_ours(options: dict[str, Any]) -> bool:
    has_other_documents = any(options.get(name) is not None for name in ("cu_seqlens", "cu_seq_lens_q", "seq_idx"))
    return RESTARTS in options or (_KERNELS in options and not has_other_documents)


# Both stay outside the graph: the ends differ in every batch, and the loop over the chunks would be unrolled.
@torch.compiler.disable
def _convolution(
    original: Callable[..., Tensor], layer: nn.Conv1d, values: Tensor, cache: object, *rest: object, **options: Any
) -> Tensor:
    """Takes the place of `causal_conv1d_forward`, whose `values` are [rows, channels, tokens]."""
    is_usual = layer.bias is None and options.get("activation") in ("silu", "swish")
    if cache is not None or not is_usual or not _is_ours(options):
        return original(layer, values, cache, *rest, **options)
    return _kernel("short_convolution", options)(values.transpose(1, 2), layer.weight.squeeze(1)).transpose(1, 2)


@torch.compiler.disable
def _delta_rule(
    original: Callable[..., tuple[Tensor, Tensor | None]], *vectors: Tensor, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes the place of `torch_chunk_gated_delta_rule`, whose `vectors` are the queries, keys and values."""
    has_state = options.get("initial_state") is not None or options.get("output_final_state")
    if has_state or not options.get("use_qk_l2norm_in_kernel") or not _is_ours(options):
        return original(*vectors, **options)
    return _kernel("gated_delta_rule", options)(*vectors, options["g"], options["beta"]), None


def restarts_at_documents(layer: nn.Module) -> bool:
    """Whether a gated DeltaNet layer has the convolution that `RESTARTS` reaches."""
    convolution = layer.get_submodule("conv1d")
    return type(convolution) is nn.Conv1d and convolution.bias is None and layer.activation in ("silu", "swish")


_REPLACEMENTS: dict[str, Callable[..., object]] = {
    "causal_conv1d_forward": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
}
