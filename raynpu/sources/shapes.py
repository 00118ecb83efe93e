"""Checks whether a checkpoint's weights fit a model."""

from torch import nn

from raynpu.checkpoint.manifest import Manifest
from raynpu.engines.base import stored_buffers
from raynpu.models.lora.weights import plain_name


def shapes_of(meta_model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each parameter, and of each buffer that a checkpoint stores."""
    tensors = dict(meta_model.named_parameters()) | {
        name: meta_model.get_buffer(name) for name in stored_buffers(meta_model)
    }
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def shape_change(manifest: Manifest, shapes: dict[str, tuple[int, ...]]) -> str | None:
    """Describes the first tensor whose shape in the checkpoint differs from `shapes`, or returns None."""
    stored = {name: tensor.shape for name, tensor in manifest.weights().items()}
    if manifest.base is not None:
        in_base = manifest.base.tensors
        stored = {name: in_base[plain_name(name)].shape for name in shapes if plain_name(name) in in_base} | stored
    for name in sorted(stored.keys() | shapes.keys()):
        if stored.get(name) != shapes.get(name):
            then, now = (list(known[name]) if name in known else "absent" for known in (stored, shapes))
            return f"the model's shape has changed ({name} was {then} and is now {now})"
    return None
