"""Every use of torch that its public interface does not cover, from torch 2.10 to 2.14.

tests/unit/distributed/test_torch_private.py fails when torch changes one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch, _pytree

if TYPE_CHECKING:
    from torch.distributed import DeviceMesh, ProcessGroup
    from torch.distributed.tensor.parallel import ParallelStyle

T = TypeVar("T")
# Sees each operator on its way to the device, in the backward pass too. torch documents it under this private path.
OperatorMode = _python_dispatch.TorchDispatchMode


def sequence_number(group: ProcessGroup) -> int:
    """Returns how many operations this rank has started on the group, or 0 if its backend does not count them.

    torch has no public counter, and a count of raynpu's own would miss the collectives of DDP, FSDP and DeepSpeed.
    """
    try:
        return group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    except RuntimeError:
        return 0


def remove_ddp_hooks(ddp: nn.parallel.DistributedDataParallel) -> None:
    """Removes DDP's gradient hooks, so that the model can be wrapped again. They otherwise last until DDP is freed."""
    ddp._remove_autograd_hooks()


def allocate_meta_tensors(model: nn.Module, device: torch.device) -> None:
    """Replaces the model's meta tensors by zeros on the device, in a way that FSDP follows.

    The public `to_empty` would also discard the buffers and parameters that have values.
    """
    model._apply(lambda tensor: torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor)


def parallel_style(apply: Callable[[nn.Module, DeviceMesh], object]) -> ParallelStyle:
    """Returns a style for `parallelize_module` that calls `apply`. A style's only method is a private one."""
    from torch.distributed.tensor.parallel import ParallelStyle

    class Style(ParallelStyle):
        def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
            apply(module, device_mesh)
            return module

    return Style()


def forward_hooks(module: nn.Module) -> list[Callable[..., object]]:
    """Returns the module's forward hooks and pre-hooks. torch can register hooks in public, but cannot list them."""
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]


def backward_hooks(module: nn.Module) -> list[Callable[..., object]]:
    """Returns the module's backward hooks and pre-hooks, which torch cannot list in public either."""
    return [*module._backward_hooks.values(), *module._backward_pre_hooks.values()]


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Returns whether a hook runs on the tensor's gradient or after its accumulation. No public call lists those."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def tensor_version(tensor: Tensor) -> int:
    """Returns autograd's count of in-place writes. The public way to notice a write is to compare with a copy."""
    return tensor._version


def view_base(tensor: Tensor) -> Tensor:
    """Returns the tensor that a view was taken from, or else the tensor itself. No public attribute names it."""
    return tensor if tensor._base is None else tensor._base


def tree_leaves(tree: object) -> list[object]:
    """Returns the leaves of nested containers. Libraries register their containers with torch's private pytree."""
    return _pytree.tree_leaves(tree)


def map_tensors(function: Callable[[Tensor], Tensor], tree: T) -> T:
    """Returns nested containers with `function` applied to each tensor. It knows the containers of `tree_leaves`."""
    return _pytree.tree_map_only(Tensor, function, tree)


@contextmanager
def without_recomputing() -> Iterator[None]:
    """Makes `torch.utils.checkpoint` keep its activations, so that no module runs again in the backward pass.

    torch has no switch for that, and code imports the function itself by name.
    """
    from unittest import mock

    from torch.utils import checkpoint

    with (
        mock.patch.object(checkpoint, "_checkpoint_hook", nullcontext),
        mock.patch.object(checkpoint.CheckpointFunction, "apply", lambda run, _, *arguments: run(*arguments)),
    ):
        yield


# The foreach operators handle a list of tensors in a few kernel launches, where a loop takes one for each tensor.
# torch documents them, but only under these private names.


def foreach_zero_(tensors: list[Tensor]) -> None:
    torch._foreach_zero_(tensors)


def foreach_mul_(tensors: list[Tensor], factor: float) -> None:
    torch._foreach_mul_(tensors, factor)


def foreach_add_(tensors: list[Tensor], others: list[Tensor], alpha: float) -> None:
    torch._foreach_add_(tensors, others, alpha=alpha)


def foreach_lerp_(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    torch._foreach_lerp_(tensors, ends, weight)


def softmax_backward(upstream: Tensor, probabilities: Tensor) -> Tensor:
    """Returns the input gradient of a softmax over the last axis, in one kernel where public operators take several."""
    return torch._softmax_backward_data(upstream, probabilities, -1, probabilities.dtype)


def onednn_linear(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes `functional.linear` with oneDNN. The public way takes tensors that are converted to oneDNN's layout."""
    return torch.ops.mkldnn._linear_pointwise.default(values, weight, bias, "none", [], "")
