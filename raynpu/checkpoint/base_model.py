"""Verifies a LoRA run's base model. Its checkpoints hold checksums of that model's weights, not the weights."""

from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor

from raynpu.checkpoint.manifest import Base, BaseTensor
from raynpu.distributed.meta_init import LazyWeights
from raynpu.errors import InputError


def describe_tensor(tensor: Tensor) -> BaseTensor:
    """Returns a tensor's shape and the checksum of its fp32 values, which a lossless cast does not change."""
    flat = (tensor.float() if tensor.is_floating_point() else tensor).detach().contiguous().view(-1)
    return BaseTensor(shape=tuple(tensor.shape), xxh3_64=xxhash.xxh3_64_hexdigest(flat.view(torch.uint8).numpy().data))


def checked(weights: Mapping[str, Tensor], base: Base) -> LazyWeights:
    """Wraps the weights so that each read is verified: the base may change at any time, or differ between nodes."""

    def read(name: str) -> Tensor:
        if name not in weights or describe_tensor(tensor := weights[name]) != base.tensors[name]:
            raise InputError(f"The base model {base} has changed: its {name} is not what the adapter was trained on.")
        return tensor

    return LazyWeights(base.tensors, read)


def differing(weights: Mapping[str, Tensor], names: Mapping[str, str], base: Base) -> list[str]:
    """Returns the weights that differ from the base model's. `names` maps each one to its name in the base."""
    return [
        name
        for name, base_name in names.items()
        if base_name not in base.tensors or describe_tensor(weights[name]) != base.tensors[base_name]
    ]
