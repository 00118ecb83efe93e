"""LoRA on the stacked weights of a mixture's experts. Each expert has its own pair of matrices.

peft's own wrapper adds the adapter to the whole stack in every call, and so computes the gradient of the whole stack.
These adapters are two more grouped products of the adapter's rank. Their first axis is the experts, like the stack's,
so that expert parallelism divides them alike.
"""

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from raynpu.models.lora.mixture import Projection
from raynpu.models.lora.schema import LoraConfig
from raynpu.models.lora.weights import STACK_ADAPTERS


class StackAdapter(nn.Module, BaseTunerLayer):
    """Holds the matrices, which `GroupedForward` applies. Whatever switches peft's layers off does so here too."""

    adapter_layer_names = ("lora_A", "lora_B")

    def __init__(self, projection: Projection, options: LoraConfig, device: torch.device) -> None:
        super().__init__()
        self.scale = options.scale
        self.dropout = nn.Dropout(options.dropout)
        self.lora_A = _matrices((projection.experts, options.rank, projection.inputs), device)
        self.lora_B = _matrices((projection.experts, projection.outputs, options.rank), device)


def _matrices(shape: tuple[int, int, int], device: torch.device) -> nn.ModuleDict:
    """Returns a module whose one parameter is `default.weight`, as in peft's layers. Its values are loaded later."""
    holder = nn.Module()
    holder.weight = nn.Parameter(torch.zeros(shape, device=device))
    return nn.ModuleDict({"default": holder})


def add_stack_adapter(model: nn.Module, stack: str, projection: Projection, options: LoraConfig) -> None:
    """Adds an adapter to the stacked weight of that name."""
    owner, _, name = stack.rpartition(".")
    experts = model.get_submodule(owner)
    if not hasattr(experts, STACK_ADAPTERS):
        experts.add_module(STACK_ADAPTERS, nn.ModuleDict())
    adapter = StackAdapter(projection, options, model.get_parameter(stack).device)
    experts.get_submodule(STACK_ADAPTERS).add_module(name, adapter)
