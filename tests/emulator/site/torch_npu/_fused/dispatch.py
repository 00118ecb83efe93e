"""Makes a reference function one operator of the dispatcher, as a fused kernel is on Ascend."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import _faults
from .._native import host_alias
from .checks import require

_library = torch.library.Library("npu", "DEF")
# The keys of a thread that is inside no operator, no mode and no autocast.
_OUTSIDE = (
    torch._C.DispatchKeySet(torch.DispatchKey.BackendSelect).add(torch.DispatchKey.ADInplaceOrView),
    torch._C.DispatchKeySet(torch.DispatchKey.AutocastCPU).add(torch.DispatchKey.AutocastPrivateUse1),
)


def define(schema, reference, shapes=None, fault=None):
    """The compiler needs `shapes` where it cannot run the reference on tensors without values."""
    name = _library.define(schema)

    def kernel(*args, **kwargs):
        devices = {value.device for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)}
        if any(device.type != "npu" for device in devices):
            raise NotImplementedError(f"Could not run 'npu::{name}' with arguments from the 'CPU' backend.")
        require(len(devices) == 1, f"{name}: expected all tensors to be on the same device")
        # On the host, so that what the reference needs along the way is not device memory.
        args, kwargs = tree_map_only(torch.Tensor, host_alias, (args, kwargs))
        with torch.no_grad(), torch._C._DisableAutocast():
            results = _faults.skew_if_wrong(fault or name, reference(*args, **kwargs))
        device = devices.pop()
        return tree_map_only(torch.Tensor, lambda result: result.contiguous().to(device), results)

    def without_values(*args, **kwargs):
        with torch._C._DisableAutocast():
            return tree_map_only(torch.Tensor, torch.Tensor.contiguous, (shapes or reference)(*args, **kwargs))

    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, without_values, "Meta")
    return getattr(torch.ops.npu, name)


def differentiate(operator, saved, backward):
    """`saved(inputs, outputs)` names what the real operator keeps, and `backward(upstream, **those)` uses it.

    That returns the gradients by the inputs' names. Only the first output has one.
    """
    names = [argument.name for argument in operator.default._schema.arguments]

    def keep(ctx, inputs, output):
        outputs = output if isinstance(output, tuple) else (output,)
        kept = saved(dict(zip(names, inputs, strict=True)), outputs)
        ctx.tensors = [name for name, value in kept.items() if isinstance(value, torch.Tensor)]
        ctx.others = {name: value for name, value in kept.items() if name not in ctx.tensors}
        ctx.save_for_backward(*(kept[name] for name in ctx.tensors))
        ctx.mark_non_differentiable(*(other for other in outputs[1:] if isinstance(other, torch.Tensor)))
        ctx.set_materialize_grads(False)

    def gradients(ctx, upstream, *_):
        tensors = dict(zip(ctx.tensors, ctx.saved_tensors, strict=True))
        found = {} if upstream is None else backward(upstream, **tensors, **ctx.others)
        return tuple(found.get(name) for name in names[: len(ctx.needs_input_grad)])

    torch.library.register_autograd(operator.default, gradients, setup_context=keep, lib=_library)


def gradients_of(function, upstream, *inputs):
    """By autograd, from inside a kernel."""
    with torch._C._ForceDispatchKeyGuard(*_OUTSIDE), torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(function(*leaves), leaves, upstream)
