"""torch's forms of the styles that transformers' tensor-parallel plans name."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel


class SummedGradients(ParallelStyle):
    """For a module that each rank holds whole and applies to its own heads, such as a norm of the queries."""

    def _apply(self, module: nn.Module, device_mesh: Any) -> nn.Module:
        group = device_mesh.get_group()

        # FSDP replaces the parameters, and their hooks with them. So an attribute hides each one during the call.
        def hide_parameters(module: nn.Module, _: Any) -> None:
            vars(module).update(
                {name: with_summed_gradient(weight, group) for name, weight in module.named_parameters(recurse=False)}
            )

        def show_parameters(module: nn.Module, *_: Any) -> None:
            for name in module._parameters:
                vars(module).pop(name, None)

        module.register_forward_pre_hook(hide_parameters)
        module.register_forward_hook(show_parameters, always_call=True)
        return module


@torch.compiler.disable
def with_summed_gradient(parameter: Tensor, group: Any) -> Tensor:
    return _SumInBackward.apply(parameter, group)


class _SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return parameter.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # HCCL takes only contiguous tensors, and torch_npu 2.10's `to` ignores a memory format.
        total = gradient.new_empty(gradient.shape, dtype=torch.float32).copy_(gradient)
        dist.all_reduce(total, group=ctx.group)
        return total, None


def torch_style(name: str) -> ParallelStyle:
    return {
        "colwise": ColwiseParallel(),
        "colwise_gather_output": ColwiseParallel(output_layouts=Replicate()),
        "rowwise": RowwiseParallel(),
        "rowwise_split_input": RowwiseParallel(input_layouts=Replicate()),
        "replicated_with_grad_allreduce": SummedGradients(),
    }[name]
