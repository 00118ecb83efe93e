"""Runs a layer's experts as grouped matmuls over all their tokens, on one rank or with expert parallelism.

It serves every family that has transformers' experts interface. No token is dropped, however uneven the load.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig

from raynpu.kernels import plain
from raynpu.kernels.interface import Kernels
from raynpu.models.causal_lm import transformers_private
from raynpu.models.causal_lm.expert_exchange import ApplyExperts, ExpertExchange
from raynpu.models.changes import has_hooks, runs_code_of
from raynpu.models.lora.mixture import Projection
from raynpu.models.lora.weights import STACK_ADAPTERS

KERNELS = ("grouped_linear", "permute", "unpermute")
SILU_CLASSES = (nn.SiLU, transformers_private.activation_class("silu"))
# The names that families give the number of experts that a token chooses.
_CHOICES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


@dataclass(eq=False)
class GroupedForward:
    """Replaces the `forward` of one of transformers' experts modules.

    It is not registered in transformers' `ExpertsInterface`, since that selects one function for the whole model. This
    holds each module's kernels and group, and must leave a user's subclass of the module alone.
    """

    experts: Any
    kernels: Kernels = field(default_factory=Kernels)
    # Set under expert parallelism.
    exchange: ExpertExchange | None = None

    # The groups' sizes differ in every call.
    @torch.compiler.disable
    def __call__(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        permute = self._kernel("permute")
        unpermute = self._kernel("unpermute")
        with torch.autocast(device, enabled=False):
            # Ascend would add int64 up on its slow AI CPU.
            ones = torch.ones(choices.numel(), dtype=torch.int32, device=choices.device)
            counts = ones.new_zeros(self.experts.num_experts).scatter_add_(0, choices.flatten(), ones)
            stacks = self._stacks(dtype)
            if self.exchange is None:
                rows, places = permute(hidden.to(dtype), choices)
                rows = self._apply(stacks, 0, rows, counts)
            else:
                experts_of = partial(self._experts_of, stacks)
                rows, places = self.exchange.run(hidden.to(dtype), choices, counts, experts_of, permute, unpermute)
            return unpermute(rows, places, weights.float()).to(hidden.dtype)

    @property
    def is_swiglu(self) -> bool:
        experts = self.experts
        if not experts.has_gate or not transformers_private.has_default_gate(experts):
            return False
        return type(experts.act_fn) in SILU_CLASSES and not has_hooks(experts.act_fn)

    def _stacks(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Returns this rank's matrices, biases and active adapters, with the experts as their first axis."""
        experts = self.experts
        own = experts.num_experts // (self.exchange.group.size() if self.exchange else 1)
        matrices = {name: getattr(experts, name) for name in _projection_names(experts)}
        biases = {f"{name}_bias": getattr(experts, f"{name}_bias") for name in matrices if experts.has_bias}
        for name, adapter in getattr(experts, STACK_ADAPTERS, {}).items():
            if not adapter.disable_adapters:
                matrices[f"{name}_lora_A"] = adapter.lora_A["default"].weight
                matrices[f"{name}_lora_B"] = adapter.lora_B["default"].weight
        stacks = {name: matrix.view(own, -1, matrix.shape[-1]) for name, matrix in matrices.items()}
        return {name: stack.to(dtype) for name, stack in (stacks | biases).items()}

    def _experts_of(self, stacks: dict[str, Tensor], spans: Sequence[range]) -> list[ApplyExperts]:
        """Returns a function that applies the experts, for each range of this rank's experts."""
        slices = {name: _Slices.apply(stack, spans) for name, stack in stacks.items()}
        return [
            partial(self._apply, {name: parts[number] for name, parts in slices.items()}, span.start)
            for number, span in enumerate(spans)
        ]

    def _apply(self, stacks: dict[str, Tensor], first: int, rows: Tensor, counts: Tensor) -> Tensor:
        """Applies the experts in `stacks`, which begin at this rank's expert `first`, to rows sorted by expert."""
        experts = self.experts
        expert_of_row = None
        if experts.has_bias or experts.has_post_expert_norm:
            expert_of_row = torch.arange(len(counts), device=rows.device).repeat_interleave(
                counts, output_size=len(rows)
            )
        up, down = _projection_names(experts)
        inner = self._activate(self._project(stacks, up, rows, counts, expert_of_row))
        rows = self._project(stacks, down, inner, counts, expert_of_row)
        if expert_of_row is not None and experts.has_post_expert_norm:
            return transformers_private.apply_post_expert_norm(experts, rows, expert_of_row + first)
        return rows

    def _project(
        self, stacks: dict[str, Tensor], name: str, rows: Tensor, counts: Tensor, expert_of_row: Tensor | None
    ) -> Tensor:
        """Applies one of the two stacked linear layers, with its bias and its adapter."""
        linear = self._kernel("grouped_linear")
        result = linear(rows, stacks[name].mT if self.experts.is_transposed else stacks[name], counts)
        if expert_of_row is not None and self.experts.has_bias:
            result = result + functional.embedding(expert_of_row, stacks[f"{name}_bias"])
        if f"{name}_lora_A" in stacks:
            adapter = getattr(self.experts, STACK_ADAPTERS)[name]
            low_rank = linear(adapter.dropout(rows), stacks[f"{name}_lora_A"], counts) * adapter.scale
            result = result + linear(low_rank, stacks[f"{name}_lora_B"], counts)
        return result

    def _activate(self, inner: Tensor) -> Tensor:
        if self.kernels.swiglu and self.is_swiglu and len(inner):
            return self.kernels.swiglu(inner)
        if self.experts.has_gate:
            return transformers_private.apply_gate(self.experts, inner).to(inner.dtype)
        return self.experts.act_fn(inner).to(inner.dtype)

    def _kernel(self, name: str) -> Callable[..., Any]:
        return getattr(self.kernels, name) or getattr(plain, name)


class _Slices(torch.autograd.Function):
    """Returns ranges of a stack's first axis, which may overlap. Plain slices would each get a full-sized gradient."""

    @staticmethod
    def forward(ctx: Any, stack: Tensor, spans: Sequence[range]) -> tuple[Tensor, ...]:
        ctx.shape = stack.shape
        ctx.spans = spans
        return tuple(stack[span.start : span.stop] for span in spans)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        if len(gradients) == 1 and gradients[0].shape == ctx.shape:
            return gradients[0], None
        total = gradients[0].new_zeros(ctx.shape)
        for span, gradient in zip(ctx.spans, gradients, strict=True):
            total[span.start : span.stop].add_(gradient)
        return total, None


def stock_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Returns by name the modules of transformers' experts interface whose `forward` the user has not changed."""
    return {name: module for name, module in model.named_modules() if _is_stock(module)}


def _is_stock(module: nn.Module) -> bool:
    if isinstance(module.forward, GroupedForward):
        return True
    # The interface gives its modules these attributes.
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed") and runs_code_of(module, "transformers.")


def grouped_forwards(model: nn.Module) -> list[GroupedForward]:
    """Installs a `GroupedForward` in each unchanged experts module, and returns all that the model has."""
    forwards = []
    for module in stock_modules(model).values():
        forward = module.forward if isinstance(module.forward, GroupedForward) else GroupedForward(module)
        module.forward = forward
        forwards.append(forward)
    return forwards


def _projection_names(experts: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def projections_of(experts: nn.Module) -> dict[str, Projection]:
    """Returns the sizes of an undivided experts module's two stacks, by their names."""
    stacks = {name: experts.get_parameter(name) for name in _projection_names(experts)}
    return {name: Projection(*(stack if experts.is_transposed else stack.mT).shape) for name, stack in stacks.items()}


def has_only_stacks(experts: nn.Module) -> bool:
    """Whether each parameter of an experts module has a part for each expert, which `GroupedForward` knows to use."""
    known = [name + suffix for name in _projection_names(experts) for suffix in ("", "_bias")]
    return all(name in (*known, "post_expert_norm.weight") for name, _ in experts.named_parameters())


def divide(model: nn.Module, exchange: ExpertExchange) -> None:
    """Keeps an equal, contiguous share of every layer's experts on each rank. Values are loaded after sharding."""
    for forward in grouped_forwards(model):
        forward.exchange = exchange
        for module in forward.experts.modules():
            for name, stack in list(module.named_parameters(recurse=False)):
                own = torch.empty(len(stack) // exchange.group.size(), *stack.shape[1:], device="meta")
                # As one matrix, since FSDP cuts along the first axis and there may be fewer experts than ranks.
                setattr(module, name, nn.Parameter(own.flatten(0, -2), stack.requires_grad))


def expert_stacks(model: nn.Module) -> list[nn.Parameter]:
    """Returns the experts' weights, in any family that stacks them into [experts, ...] tensors."""
    named = model.named_parameters()
    return [parameter for name, parameter in named if parameter.ndim == 3 and "experts" in name.split(".")]


def choices_per_token(config: PreTrainedConfig) -> int:
    """Returns how many experts a token chooses in a layer, or 0 if the config does not say."""
    return next((value for name in _CHOICES if isinstance(value := getattr(config, name, None), int)), 0)
