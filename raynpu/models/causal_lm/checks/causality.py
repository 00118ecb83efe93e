"""Refuses a model that sees later tokens. Its loss falls beautifully, and means nothing."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from raynpu.errors import InputError
from raynpu.models.causal_lm.fused.loss_head import logits_of
from raynpu.models.changes import runs_code_of

# A larger model is not built in the driver, and is judged by its settings alone.
_MOST_PARAMETERS_TO_TRY = 20_000_000
_TOKENS = 8
# Settings that open the mask, each with the value that closes it.
_SWITCHES = {"is_causal": True, "causal": True, "use_bidirectional_attention": False}

Restore = Callable[[Mapping[str, Tensor]], Any]


def check_causal(meta_model: Any, restore: Restore, longest: int, vocabulary: int) -> None:
    config = getattr(meta_model, "config", None)
    if isinstance(meta_model, PreTrainedModel):
        _check_settings(meta_model, config)
    is_small = sum(parameter.numel() for parameter in meta_model.parameters()) <= _MOST_PARAMETERS_TO_TRY
    if is_small and _looks_ahead(meta_model, restore, min(longest, _TOKENS), vocabulary):
        is_stock = all(runs_code_of(module, ("torch.", "transformers.")) for module in meta_model.modules())
        if not is_stock or config is None:
            raise InputError(
                "The model sees later tokens. Where the mask that an attention layer gets is None, that layer must "
                "itself be causal, as with is_causal=True."
            )
        raise _refusal(config, None)


def _check_settings(meta_model: Any, config: Any) -> None:
    for name, closed in _SWITCHES.items():
        value = getattr(config, name, None)
        # Gemma's "vision" opens the mask between the tokens of an image alone.
        if value not in (None, "vision") and bool(value) != closed:
            raise _refusal(config, f"model.config.{name}={str(closed).lower()}")
    if config.model_type == "cpmant" or getattr(config, "attn_type", None) == "bi":
        raise _refusal(config, None)
    if getattr(config, "is_decoder", None) is False and any(map(_is_open, meta_model.modules())):
        raise _refusal(config, "model.config.is_decoder=true")


def _is_open(module: Any) -> bool:
    return any(vars(module).get(name) is False for name in ("is_decoder", "is_causal"))


def _looks_ahead(meta_model: Any, restore: Restore, length: int, vocabulary: int) -> bool:
    """Whether the first half's logits depend on the second half, under weights with which every path counts."""
    half = length // 2
    tokens = torch.arange(length).repeat(2, 1) + 10
    tokens[1, half:] += length
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = restore(
            {name: telling_values(name, parameter.shape) for name, parameter in meta_model.named_parameters()}
        )
        try:
            rows = tokens[:, None] % vocabulary
            one, other = (logits_of(model, row) for row in rows)
        except Exception:  # It may need its device. If it is wrong, the workers will say so.
            return False
    return bool(half and (one - other)[0, :half].abs().max() > 1e-3 * one.abs().max())


def telling_values(name: str, shape: torch.Size) -> Tensor:
    if len(shape) > 1:
        return torch.randn(shape) / max(shape[-1], 1) ** 0.5
    return torch.randn(shape) / 10 + ("bias" not in name)


def _refusal(config: Any, remedy: str | None) -> InputError:
    way_out = f"Set {remedy}." if remedy else "Choose another family."
    return InputError(f"model.family={config.model_type} is not causal here: it sees later tokens. {way_out}")
