"""Maps the styles in transformers' tensor-parallel plans to torch's `ParallelStyle`s."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from raynpu.distributed.torch_private import parallel_style


def sum_gradients(module: nn.Module, group: ProcessGroup) -> None:
    """All-reduces the gradients of a replicated module that each rank applies to other values, such as a query norm."""

    # FSDP replaces the parameters, and their hooks with them. So an attribute shadows each one during the call.
    def shadow_parameters(module: nn.Module, _: object) -> None:
        vars(module).update(
            {name: with_summed_gradient(weight, group) for name, weight in module.named_parameters(recurse=False)}
        )

    def restore_parameters(module: nn.Module, *_: object) -> None:
        for name, _weight in module.named_parameters(recurse=False):
            vars(module).pop(name, None)

    module.register_forward_pre_hook(shadow_parameters)
    module.register_forward_hook(restore_parameters, always_call=True)


@torch.compiler.disable
def with_summed_gradient(parameter: Tensor, group: ProcessGroup) -> Tensor:
    """Returns a copy of the parameter whose gradient is all-reduced over the group, in fp32."""
    return _SumInBackward.apply(parameter, group)


class _SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, group: ProcessGroup) -> Tensor:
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
        "replicated_with_grad_allreduce": parallel_style(lambda module, mesh: sum_gradients(module, mesh.get_group())),
    }[name]
