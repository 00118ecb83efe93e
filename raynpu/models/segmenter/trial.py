"""A forward pass on the meta device, which costs no memory: whether the model runs, and what it keeps."""

import torch
from torch import Tensor, nn

from raynpu.models.segmenter.architectures import logits_of

# BatchNorm on a feature of one pixel needs two.
_IMAGES = 2


def kept_values(model: nn.Module, bands: int, size: tuple[int, int]) -> int:
    """For one training sample, the values that the backward pass needs, in the working precision."""
    kept: dict[torch.UntypedStorage, int] = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        run(model.train(), bands, size)
    for tensor in [*model.parameters(), *model.buffers()]:
        kept.pop(tensor.untyped_storage(), None)
    return sum(kept.values()) // torch.float32.itemsize // _IMAGES


def run(model: nn.Module, bands: int, size: tuple[int, int]) -> None:
    with torch.device("meta"):
        logits_of(model, torch.empty(_IMAGES, bands, *size))


def needs_values(error: Exception) -> bool:
    """Whether the meta device is at fault, and not the model."""
    return isinstance(error, NotImplementedError) or "meta" in str(error).lower()
