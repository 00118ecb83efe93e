"""Saves and restores a model's buffers, such as BatchNorm's statistics, around passes that must leave no trace."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn


class SavedBuffers:
    """A copy of some of a model's buffers, which takes one kernel for each dtype."""

    def __init__(self, model: nn.Module, names: Iterable[str]) -> None:
        self._model = model
        self._buffers = {name: model.get_buffer(name) for name in names}
        self._groups: defaultdict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
        for buffer in self._buffers.values():
            # An expanded tensor cannot be written to, by the model or by `restore`.
            if 0 not in buffer.stride():
                self._groups[buffer.device, buffer.dtype].append(buffer.detach())
        self._values = [torch.cat([buffer.flatten() for buffer in group]) for group in self._groups.values()]

    def restore(self) -> None:
        for name, buffer in self._buffers.items():
            owner, _, attribute = name.rpartition(".")
            setattr(self._model.get_submodule(owner), attribute, buffer)
        for group, values in zip(self._groups.values(), self._values, strict=True):
            for buffer, part in zip(group, values.split([buffer.numel() for buffer in group]), strict=True):
                buffer.copy_(part.view(buffer.shape))
