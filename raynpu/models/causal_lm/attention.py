"""Causal attention without a mask, for the calls that need none.

transformers builds no mask for an implementation that it has no mask function for. Building one waits for the device,
and causal SDPA without a mask is the form that reaches the fused kernel on CUDA and on Ascend.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

# Both run the same function, so a block that is recomputed after another call gives what it gave before.
_WITHOUT_MASK, _WITH_MASK = "raynpu_causal", "raynpu_masked"
# A call of the model that has any other argument, such as a mask, positions or a cache, gets transformers' own mask.
_PLAIN_CALL = {"input_ids", "inputs_embeds", "use_cache", "output_hidden_states", "return_dict", "num_items_in_batch"}
# The options of an attention call that its mask already accounts for, or that do not concern attention.
_PLAIN_OPTIONS = {*_PLAIN_CALL, "scaling", "position_ids"}


def skip_needless_masks(model: Any, kernel: Callable[[Tensor, Tensor, Tensor, float], Tensor] | None) -> None:
    for module in model.modules():
        if hasattr(module, "is_causal"):
            module.causal_attention_kernel = kernel
    model.config._attn_implementation = _WITHOUT_MASK
    model.base_model.register_forward_pre_hook(_choose_implementation, with_kwargs=True)


def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Any:
    """Takes what transformers' `sdpa_attention_forward` takes."""
    kernel = getattr(module, "causal_attention_kernel", None)
    is_plain = (
        len(rest) == 1
        and rest[0] is None
        and getattr(module, "is_causal", True)
        and query.shape == key.shape == value.shape
        and all(name in _PLAIN_OPTIONS or _is_unset(name, option) for name, option in options.items())
    )
    if kernel is None or not is_plain:
        return sdpa_attention_forward(module, query, key, value, *rest, **options)
    scale = options.get("scaling")
    result = kernel(query, key, value, query.shape[-1] ** -0.5 if scale is None else scale)
    return result.transpose(1, 2).contiguous(), None


AttentionInterface.register(_WITHOUT_MASK, attend)
AttentionInterface.register(_WITH_MASK, attend)
AttentionMaskInterface.register(_WITH_MASK, sdpa_mask)


def _is_unset(name: str, option: Any) -> bool:
    return option is None or (name == "dropout" and option == 0)


def _choose_implementation(base_model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    is_plain = all(argument is None for argument in arguments[1:]) and all(
        name in _PLAIN_CALL or argument is None for name, argument in keywords.items()
    )
    wanted = _WITHOUT_MASK if is_plain else _WITH_MASK
    # A callback may have chosen another implementation since, and that one stays.
    if base_model.config._attn_implementation == (_WITH_MASK if is_plain else _WITHOUT_MASK):
        base_model.config._attn_implementation = wanted
