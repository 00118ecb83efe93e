"""Translates peft's weight names, and merges adapters into the base weights."""

import re
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from raynpu.distributed.meta_init import LazyWeights

# These follow the name of an adapted layer.
MATRIX_A = ".lora_A.default.weight"
MATRIX_B = ".lora_B.default.weight"
BASE_LAYER = ".base_layer."
# The adapter of an experts module's `down_proj` is its `expert_adapters.down_proj`.
STACK_ADAPTERS = "expert_adapters"
_OF_A_STACK = re.compile(rf"((.+)\.{STACK_ADAPTERS}\.(\w+)){re.escape(MATRIX_A)}")


def plain_name(name: str) -> str:
    """Returns the name that a weight of the adapted model has in the model without adapters."""
    return name.replace(BASE_LAYER, ".")


def is_adapter(name: str) -> bool:
    return name.endswith((MATRIX_A, MATRIX_B))


def adapted_layers(names: Iterable[str]) -> list[str]:
    """Returns the adapted linear layers, given the names of a model's weights."""
    names = list(names)
    of_stacks = set(adapted_stacks(names).values())
    adapters = [name.removesuffix(MATRIX_A) for name in names if name.endswith(MATRIX_A)]
    return [name for name in adapters if name not in of_stacks]


def adapted_stacks(names: Iterable[str]) -> dict[str, str]:
    """Maps each adapted stack of experts to its adapter, given the names of a model's weights."""
    return {f"{match[2]}.{match[3]}": match[1] for name in names if (match := _OF_A_STACK.fullmatch(name))}


def is_transposed(layer: nn.Module) -> bool:
    """Whether the layer's matrices are [inputs, outputs], as those of GPT-2's Conv1D and of some experts are."""
    return is_conv1d(layer) or getattr(layer, "is_transposed", False) is True


def is_conv1d(layer: nn.Module) -> bool:
    """Whether the layer is GPT-2's Conv1D, which is a linear layer."""
    return type(layer).__name__ == "Conv1D"


def merged(weights: Mapping[str, Tensor], plain_model: nn.Module, scale: float) -> LazyWeights:
    """Returns the weights with the adapters merged in, lazily. peft's merge needs the whole model in memory."""
    names = {plain_name(name): name for name in weights if not is_adapter(name)}
    layers = {f"{layer}.weight": layer for layer in adapted_layers(weights)}
    adapters = layers | adapted_stacks(weights)

    def read(name: str) -> Tensor:
        weight = weights[names[name]]
        if name not in adapters:
            return weight
        update = (weights[adapters[name] + MATRIX_B] @ weights[adapters[name] + MATRIX_A]).mul_(scale)
        owner = plain_model.get_submodule(name.rpartition(".")[0])
        return weight + (update.mT if is_transposed(owner) else update)

    return LazyWeights(names, read)
