"""Activation checkpointing of a transformers model: whole layers, or their feed-forward blocks alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer, PreTrainedModel

from raynpu.config.engine import EngineConfig
from raynpu.errors import InputError


def recompute_layers(model: PreTrainedModel) -> None:
    """Checkpoints every layer."""
    if not getattr(model, "supports_gradient_checkpointing", False):
        raise InputError(f"engine.activation_checkpointing is not supported by {_family(model)}.")
    # Newer transformers has renamed it.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def recompute_share(model: PreTrainedModel, engine: EngineConfig) -> None:
    """Checkpoints the config's share of this rank's layers.

    These are the first ones: when the backward pass recomputes them, it has freed the others' activations.
    """
    recompute_layers(model)
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise InputError(f"{_family(model)} recomputes all layers or none. Set engine.activation_checkpointing=true.")
    for layer in layers[engine.recomputed_layers(len(layers)) :]:
        layer.gradient_checkpointing = False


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
