"""Causal attention without a mask, for the calls that need none: also over packed documents and in sliding windows.

transformers builds no mask for an implementation that it has no mask function for. Building one waits for the device,
and takes memory by the square of the context. Causal SDPA without a mask is the form that reaches the fused kernel on
CUDA.
"""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from raynpu.kernels import plain
from raynpu.kernels.interface import Kernels
from raynpu.kernels.varlen import Ends, lengths_of
from raynpu.models.causal_lm.fused.linear_attention import RESTARTS, delta_layers
from raynpu.models.causal_lm.token_split import SPLIT
from raynpu.models.causal_lm.transformers_private import (
    attention_implementation,
    set_attention_implementation,
    stock_sdpa,
)
from raynpu.models.changes import has_hooks, runs_code_of

# The keyword of a model's call that brings `Documents` to each attention layer, also when that layer is recomputed.
DOCUMENTS = "raynpu_documents"
# Both run the same function, so a block that is recomputed after another call gives what it gave before.
WITHOUT_MASK = "raynpu_causal"
_WITH_MASK = "raynpu_masked"
# A call of the model that has any other argument, such as a mask, positions or a cache, gets transformers' own mask.
_PLAIN_CALL = {"input_ids", "inputs_embeds", "use_cache", "output_hidden_states", "return_dict", "num_items_in_batch"}
_PACKED_CALL = {*_PLAIN_CALL, "position_ids", DOCUMENTS, RESTARTS}
# The options of an attention call that every form here honours, or that do not concern attention.
_KNOWN_OPTIONS = {*_PACKED_CALL, "scaling", "dropout", "sliding_window", "is_causal", "output_router_logits"}

sdpa_attention_forward, sdpa_mask = stock_sdpa()


@dataclass(frozen=True)
class Documents:
    """The document boundaries of a packed batch.

    They are wrapped in an object because compiled code would specialise on a tuple's length.
    """

    ends: Ends


def skip_needless_masks(model: PreTrainedModel, kernels: Kernels) -> None:
    """Switches the model to `attend`, and adds a hook that decides for each call whether it needs a mask."""
    base = model.base_model
    base.takes_documents = is_stock_attention(base)
    # Only the mask tells the user's own layer about the window.
    if has_window(model.config) and not base.takes_documents:
        return
    for module in base.modules():
        if hasattr(module, "is_causal"):
            module.causal_attention_kernel = kernels.causal_attention
            module.varlen_attention_kernel = kernels.varlen_attention
    set_attention_implementation(model.config, WITHOUT_MASK)
    base.register_forward_pre_hook(_choose_implementation, with_kwargs=True)


def takes_documents(base_model: PreTrainedModel) -> bool:
    """Whether a call may have the keyword `DOCUMENTS`, and then needs no mask."""
    is_ours = attention_implementation(base_model.config) in (WITHOUT_MASK, _WITH_MASK)
    return is_ours and vars(base_model).get("takes_documents", False)


def needs_no_mask(base_model: PreTrainedModel) -> bool:
    """Whether the call that is beginning runs without a mask, as it must if its tokens are split among ranks."""
    return takes_documents(base_model) and attention_implementation(base_model.config) == WITHOUT_MASK


def has_window(config: PreTrainedConfig) -> bool:
    """Whether any layer uses sliding-window attention."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    return bool(getattr(config, "sliding_window", None)) and "sliding_attention" in kinds


def is_stock_attention(base_model: PreTrainedModel) -> bool:
    """Whether a call's keywords are sure to reach `attend`, with the window that transformers' mask would have."""
    family = type(base_model).forward.__module__
    config = base_model.config
    layers = base_model.layers if hasattr(base_model, "layers") else base_model.h
    kinds = getattr(config, "layer_types", None) or [None] * len(layers)
    for layer, kind in zip(layers, kinds, strict=False):
        attentions = [child for child in layer.children() if hasattr(child, "is_causal")] or delta_layers(layer)
        if not attentions or any(has_hooks(part) or not runs_code_of(part, family) for part in (layer, *attentions)):
            return False
        window = config.sliding_window if kind == "sliding_attention" else None
        if getattr(attentions[0], "sliding_window", window) != window:
            return False
    return True


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Computes attention with the best kernel for the call. It has the signature of `sdpa_attention_forward`."""
    if split := options.pop(SPLIT, None):
        query, key, value = split.by_heads(query, key, value)
        # Key-value heads may have been repeated.
        layer = _with_groups(module, query.shape[1] // key.shape[1])
        return split.by_tokens(attend(layer, query, key, value, *rest, **options)[0]), None
    tokens = query.shape[2]
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if len(rest) != 1 or rest[0] is not None or not is_causal or key.shape[2] != tokens:
        return sdpa_attention_forward(module, query, key, value, *rest, **options)
    documents = options.get(DOCUMENTS)
    window = options.get("sliding_window")
    window = window if window and window < tokens else None
    scale = options.get("scaling")
    dropout = options.get("dropout") or 0.0
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    is_known = all(name in _KNOWN_OPTIONS or option is None for name, option in options.items())
    if documents is None and window is not None and torch.compiler.is_compiling():
        # A mask keeps the graph whole. A recomputed block whose graph breaks would not be compiled at all.
        mask = plain.causal_band(tokens, tokens, window, query.device)[None, None]
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    if documents is not None or window is not None:
        if is_known:
            return _attend_by_documents(module, query, key, value, documents, scale, window, dropout), None
        return sdpa_attention_forward(module, query, key, value, _dense_mask(query, documents, window), **options)
    kernel = getattr(module, "causal_attention_kernel", None)
    if kernel is None or dropout or not is_known or not query.shape[-1] == key.shape[-1] == value.shape[-1]:
        return sdpa_attention_forward(module, query, key, value, None, **options)
    return kernel(query, key, value, scale).transpose(1, 2).contiguous(), None


def _with_groups(module: nn.Module, groups: int) -> Any:
    """Returns the attention layer, or a shallow copy of its attributes with another `num_key_value_groups`."""
    if getattr(module, "num_key_value_groups", 1) == groups:
        return module
    return SimpleNamespace(**vars(module) | {"num_key_value_groups": groups})


AttentionInterface.register(WITHOUT_MASK, attend)
AttentionInterface.register(_WITH_MASK, attend)
AttentionMaskInterface.register(_WITH_MASK, sdpa_mask)


# Outside the graph, since the ends differ in every batch, and Ascend's operator has no graph mode.
@torch.compiler.disable
def _attend_by_documents(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Documents | None,
    scale: float,
    window: int | None,
    dropout: float,
) -> Tensor:
    kernel = getattr(module, "varlen_attention_kernel", None) or plain.varlen_attention
    # Autocast leaves a fused kernel's inputs as they are, and rotary embedding may have widened two of them.
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    q, k, v = (each.to(dtype).transpose(1, 2).flatten(0, 1) for each in (query, key, value))
    return kernel(q, k, v, _ends_of(query, documents), scale, window, dropout).unflatten(0, (len(query), -1))


@torch.compiler.disable
def _dense_mask(query: Tensor, documents: Documents | None, window: int | None) -> Tensor:
    rows, _, tokens, _ = query.shape
    lengths = torch.tensor(lengths_of(_ends_of(query, documents)))
    owners = torch.repeat_interleave(lengths).view(rows, 1, tokens).to(query.device)
    return (owners[..., None] == owners[..., None, :]) & plain.causal_band(tokens, tokens, window, query.device)


def _ends_of(query: Tensor, documents: Documents | None) -> Ends:
    """Returns the documents' ends in the flattened batch. Without documents, each row counts as one."""
    rows, _, tokens, _ = query.shape
    return documents.ends if documents else tuple(range(tokens, rows * tokens + 1, tokens))


def _choose_implementation(
    base_model: PreTrainedModel, arguments: tuple[object, ...], keywords: dict[str, object]
) -> None:
    """Has transformers build a mask for this call only if the call has an argument that needs one."""
    allowed = _PACKED_CALL if DOCUMENTS in keywords else _PLAIN_CALL
    is_plain = all(argument is None for argument in arguments[1:]) and all(
        name in allowed or argument is None for name, argument in keywords.items()
    )
    wanted = WITHOUT_MASK if is_plain else _WITH_MASK
    # A callback may have chosen another implementation since, and that one stays.
    if attention_implementation(base_model.config) == (_WITH_MASK if is_plain else WITHOUT_MASK):
        set_attention_implementation(base_model.config, wanted)
