"""Refuses a model that sees later tokens. Its loss would fall and mean nothing."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from raynpu.errors import InputError
from raynpu.models.causal_lm.fused.loss_head import logits_of
from raynpu.models.changes import runs_code_of

# A larger model is not built in the driver, and is judged by its settings alone.
_MOST_PARAMETERS_TO_TRY = 20_000_000
_TOKENS = 8
# Settings that can make attention bidirectional, each with the value that keeps it causal.
_CAUSAL_SETTINGS = {"is_causal": True, "causal": True, "use_bidirectional_attention": False}

Restore = Callable[[Mapping[str, Tensor]], nn.Module]


def check_causal(meta_model: nn.Module, restore: Restore, longest: int, vocabulary: int) -> None:
    """Checks the model's settings and, if it is small, tries it on the CPU. `restore` builds it from given weights."""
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


def _check_settings(meta_model: PreTrainedModel, config: PreTrainedConfig) -> None:
    for name, closed in _CAUSAL_SETTINGS.items():
        value = getattr(config, name, None)
        # Gemma's "vision" is bidirectional only among the tokens of an image.
        if value not in (None, "vision") and bool(value) != closed:
            raise _refusal(config, f"model.config.{name}={str(closed).lower()}")
    if config.model_type == "cpmant" or getattr(config, "attn_type", None) == "bi":
        raise _refusal(config, None)
    if getattr(config, "is_decoder", None) is False and any(map(_is_bidirectional, meta_model.modules())):
        raise _refusal(config, "model.config.is_decoder=true")


def _is_bidirectional(module: nn.Module) -> bool:
    """Whether the module says that its attention is bidirectional."""
    return any(vars(module).get(name) is False for name in ("is_decoder", "is_causal"))


def _looks_ahead(meta_model: nn.Module, restore: Restore, length: int, vocabulary: int) -> bool:
    """Whether the logits of a row's first half depend on its second half."""
    half = length // 2
    tokens = torch.arange(length).repeat(2, 1) + 10
    tokens[1, half:] += length
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = restore(
            {name: trial_weights(name, parameter.shape) for name, parameter in meta_model.named_parameters()}
        )
        try:
            rows = tokens[:, None] % vocabulary
            one, other = (logits_of(model, row) for row in rows)
        except Exception:  # It may need its device. If it is wrong, the workers will say so.
            return False
    return bool(half and (one - other)[0, :half].abs().max() > 1e-3 * one.abs().max())


def trial_weights(name: str, shape: torch.Size) -> Tensor:
    """Returns random weights that are large enough for every path through the model to show in its output."""
    if len(shape) > 1:
        return torch.randn(shape) / max(shape[-1], 1) ** 0.5
    return torch.randn(shape) / 10 + ("bias" not in name)


def _refusal(config: PreTrainedConfig, remedy: str | None) -> InputError:
    way_out = f"Set {remedy}." if remedy else "Choose another family."
    return InputError(f"model.family={config.model_type} is not causal here: it sees later tokens. {way_out}")
