"""Translates peft's weight names, and merges adapters into the base weights."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from raynpu.distributed.meta_init import LazyWeights

# These follow the name of an adapted layer.
MATRIX_A = ".lora_A.default.weight"
MATRIX_B = ".lora_B.default.weight"
BASE_LAYER = ".base_layer."


def plain_name(name: str) -> str:
    """Returns the name that a weight of the adapted model has in the model without adapters."""
    return name.replace(BASE_LAYER, ".")


def is_adapter(name: str) -> bool:
    return name.endswith((MATRIX_A, MATRIX_B))


def adapted_layers(names: Iterable[str]) -> list[str]:
    return [name.removesuffix(MATRIX_A) for name in names if name.endswith(MATRIX_A)]


def is_transposed(layer: nn.Module) -> bool:
    """Whether the layer is GPT-2's Conv1D, a linear layer whose weight is [inputs, outputs]."""
    return type(layer).__name__ == "Conv1D"


def merged(weights: Mapping[str, Tensor], plain_model: nn.Module, scale: float) -> LazyWeights:
    """Returns the weights with the adapters merged in, lazily. peft's merge needs the whole model in memory."""
    names = {plain_name(name): name for name in weights if not is_adapter(name)}
    layers = {f"{layer}.weight": layer for layer in adapted_layers(weights)}

    def read(name: str) -> Tensor:
        weight = weights[names[name]]
        if name not in layers:
            return weight
        layer = layers[name]
        update = (weights[layer + MATRIX_B] @ weights[layer + MATRIX_A]).mul_(scale)
        return weight + (update.T if is_transposed(plain_model.get_submodule(layer)) else update)

    return LazyWeights(names, read)
