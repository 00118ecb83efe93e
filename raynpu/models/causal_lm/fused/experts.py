"""Runs a layer's experts as grouped matmuls over all their tokens, on one rank or with expert parallelism.

No token is dropped, however uneven the load.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from raynpu.distributed.differentiable import all_to_all
from raynpu.kernels import plain
from raynpu.kernels.interface import Kernels
from raynpu.models.causal_lm import transformers_private
from raynpu.models.changes import has_hooks, runs_code_of

FAMILIES = ("qwen3_moe", "mixtral", "deepseek_v3")
CODE = tuple(map(transformers_private.modeling_module_name, FAMILIES))
KERNELS = ("grouped_linear", "permute", "unpermute")
SILU_CLASSES = (nn.SiLU, transformers_private.activation_class("silu"))


@dataclass(eq=False)
class GroupedForward:
    """Replaces the `forward` of one of transformers' experts modules.

    It is not registered in transformers' `ExpertsInterface`, since that selects one function for the whole model. This
    holds each module's kernels and group, and must leave a user's subclass of the module alone.
    """

    experts: Any
    kernels: Kernels = field(default_factory=Kernels)
    # The ranks that divide the experts.
    group: ProcessGroup | None = None

    # The groups' sizes differ in every call.
    @torch.compiler.disable
    def __call__(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        with torch.autocast(device, enabled=False):
            # Ascend would add int64 up on its slow AI CPU.
            ones = torch.ones(choices.numel(), dtype=torch.int32, device=choices.device)
            counts = ones.new_zeros(self.experts.num_experts).scatter_add_(0, choices.flatten(), ones)
            rows, places = self._kernel("permute")(hidden.to(dtype), choices)
            rows = self._apply(rows, counts) if self.group is None else self._apply_on_owners(rows, counts)
            return self._kernel("unpermute")(rows, places, weights.float()).to(hidden.dtype)

    @property
    def is_swiglu(self) -> bool:
        activation = self.experts.act_fn
        return type(activation) in SILU_CLASSES and not has_hooks(activation)

    def _apply_on_owners(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Sends each row to the rank that has its expert, applies the experts there, and brings the results back."""
        assert self.group is not None
        ranks = self.group.size()
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=self.group)
        # The layer's one wait for the device: an uneven all-to-all takes its lengths from the host.
        sent, received = torch.stack([counts, arriving]).view(2, ranks, -1).sum(2).tolist()
        rows = all_to_all(rows, self.group, sent, received)
        own = len(counts) // ranks
        if own == 1:
            return all_to_all(self._apply(rows, arriving.sum(dtype=torch.int32)[None]), self.group, received, sent)
        # The rows arrive sorted by their sender first, and only then by their expert.
        experts = torch.arange(own, device=rows.device).repeat(ranks).repeat_interleave(arriving, output_size=len(rows))
        rows, places = self._kernel("permute")(rows, experts[:, None])
        rows = self._kernel("unpermute")(
            self._apply(rows, arriving.view(ranks, own).sum(0, dtype=torch.int32)), places, None
        )
        return all_to_all(rows, self.group, received, sent)

    def _apply(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Applies this rank's experts to rows that are sorted by expert. `counts` has the rows of each expert."""
        experts = self.experts
        linear = self._kernel("grouped_linear")
        gate_up, down = (
            weight.view(len(counts), -1, weight.shape[-1]).to(rows.dtype)
            for weight in (experts.gate_up_proj, experts.down_proj)
        )
        gate_and_up = linear(rows, gate_up, counts)
        if self.kernels.swiglu and self.is_swiglu and len(rows):
            return linear(self.kernels.swiglu(gate_and_up), down, counts)
        gate, up = gate_and_up.chunk(2, dim=-1)
        return linear(experts.act_fn(gate) * up, down, counts)

    def _kernel(self, name: str) -> Callable[..., Any]:
        return getattr(self.kernels, name) or getattr(plain, name)


def is_stock(module: nn.Module) -> bool:
    """Whether the module is a known family's experts module, and runs transformers' code."""
    return hasattr(module, "gate_up_proj") and runs_code_of(module, CODE)


def grouped_forwards(model: nn.Module) -> list[GroupedForward]:
    """Installs a `GroupedForward` in each unchanged experts module, and returns all that the model has."""
    for module in filter(is_stock, model.modules()):
        module.forward = GroupedForward(module)
    return [module.forward for module in model.modules() if isinstance(module.forward, GroupedForward)]


def divide(model: nn.Module, group: ProcessGroup) -> None:
    """Keeps an equal, contiguous share of every layer's experts on each rank. Values are loaded after sharding."""
    for forward in grouped_forwards(model):
        forward.group = group
        for name, stack in list(forward.experts.named_parameters(recurse=False)):
            # As one matrix, since FSDP cuts along the first axis and there may be fewer experts than ranks.
            own = torch.empty(len(stack) // group.size() * stack.shape[1], stack.shape[2], device="meta")
            setattr(forward.experts, name, nn.Parameter(own, stack.requires_grad))


def expert_stacks(model: nn.Module) -> list[nn.Parameter]:
    """Returns the experts' weights, in any family that stacks them into [experts, ...] tensors."""
    named = model.named_parameters()
    return [parameter for name, parameter in named if parameter.ndim == 3 and "experts" in name.split(".")]
