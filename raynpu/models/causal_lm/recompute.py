"""Activation checkpointing of a transformers model: whole layers, or their feed-forward blocks alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from raynpu.errors import InputError


def recompute_layers(model: PreTrainedModel) -> None:
    if not getattr(model, "supports_gradient_checkpointing", False):
        raise InputError(f"engine.activation_checkpointing is not supported by {_family(model)}.")
    # Newer transformers has renamed it.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def recompute_feed_forward(model: PreTrainedModel) -> None:
    """Checkpoints each layer's `mlp` only.

    That block holds most of a layer's activations. Attention, most of the work at a long context, then runs once.
    """
    blocks = [module.mlp for module in model.modules() if "mlp" in dict(module.named_children())]
    if not blocks:
        raise InputError(
            f"engine.activation_checkpointing=selective recomputes each layer's `mlp`, and {_family(model)} has none."
        )
    for block in blocks:
        forward = block.forward
        if getattr(block, "jitter_noise", 0):
            forward = partial(_on_a_copy, forward)
        block.forward = partial(_recomputed, forward)


def _recomputed(forward: Callable[..., Tensor], *arguments: Tensor, **keywords: Any) -> Tensor:
    return checkpoint(forward, *arguments, use_reentrant=False, **keywords)


def _on_a_copy(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """Calls `forward` on a copy, since Mixtral adds its noise in place and would spoil the input for recomputing."""
    return forward(hidden.clone())


def _family(model: PreTrainedModel) -> str:
    return str(model.config.model_type) if isinstance(model, PreTrainedModel) else type(model).__name__
