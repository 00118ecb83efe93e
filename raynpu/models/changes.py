"""Finds where the user's code has changed a model, so that nothing that assumes the stock code is applied there."""

from functools import partial
from types import FunctionType

import torch
from torch import nn

from raynpu.distributed.torch_private import backward_hooks, forward_hooks

# These differ between two builds of one model, or as `vocab_size` go stale when it is resized.
_INCIDENTAL = ("training", "name_or_path", "vocab_size")
_LIBRARIES = (
    *("raynpu.", "torch.", "transformers.", "kernels.", "deepspeed.", "peft."),
    *("timm.", "segmentation_models_pytorch."),
)


def is_library_code(member: object) -> bool:
    """Whether a function or class comes from raynpu or from one of the model libraries, and not the user."""
    member = member.func if isinstance(member, partial) else member
    # A function's globals tell where it was written, whatever `functools.wraps` says.
    written_in = getattr(member, "__globals__", {}).get("__name__") or getattr(member, "__module__", None)
    return str(written_in).startswith(_LIBRARIES)


def runs_code_of(module: nn.Module, package: str | tuple[str, ...]) -> bool:
    """Whether the module's `forward` is the one that `package` has written."""
    forward = type(module).forward
    return "forward" not in vars(module) and forward.__module__.startswith(package) and is_library_code(forward)


def has_hooks(module: nn.Module) -> bool:
    """Whether the module has a forward or backward hook of the user's. The engines' hooks do not count."""
    return not all(is_library_code(hook) for hook in [*forward_hooks(module), *backward_hooks(module)])


def changed_modules(model: nn.Module, stock: nn.Module) -> list[str]:
    """Returns the names of the modules that compute differently from `stock` on equal weights. The root is ""."""
    own, theirs = (dict(root.named_modules(remove_duplicate=False)) for root in (model, stock))
    own_ties = _first_names(model)
    their_ties = _first_names(stock)
    tied_otherwise = {name.rpartition(".")[0] for name, first in own_ties.items() if their_ties.get(name) != first}
    return [
        name
        for name in own | theirs
        if name not in own or name not in theirs or name in tied_otherwise or _differs(own[name], theirs[name])
    ]


def _first_names(model: nn.Module) -> dict[str, str]:
    """Maps each name of a parameter to its first name, which differs for tied weights."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    return {name: first[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}


def _differs(module: nn.Module, stock: nn.Module) -> bool:
    return (
        type(module) is not type(stock)
        or _count_hooks(module) != _count_hooks(stock)
        or any(callable(value) and name not in vars(stock) for name, value in vars(module).items())
        or any(_settings(module).get(name) != value for name, value in _settings(stock).items())
        or _shapes(module) != _shapes(stock)
        or any(not _is_same_buffer(module, stock, name) for name in _non_persistent_buffers(stock))
    )


def _non_persistent_buffers(module: nn.Module) -> set[str]:
    names = {name for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)}
    return names - module.state_dict(keep_vars=True).keys() if names else names


def _count_hooks(module: nn.Module) -> int:
    return len(forward_hooks(module))


def _settings(module: nn.Module) -> dict[str, object]:
    """Returns the module's plain public attributes, and the code of those that are functions."""
    settings: dict[str, object] = {}
    for name, value in vars(module).items():
        function = getattr(value, "__func__", value)
        if name.startswith("_") or name in _INCIDENTAL:
            continue
        if isinstance(value, bool | int | float | str | tuple | None):
            settings[name] = value
        elif isinstance(function, FunctionType):
            settings[name] = function.__code__
    return settings


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    return {name: tensor.shape for name, tensor in tensors}


def _is_same_buffer(module: nn.Module, stock: nn.Module, name: str) -> bool:
    """Whether a non-persistent buffer, such as the rotary frequencies, is what loading would recompute."""
    own = getattr(module, name, None)
    theirs = getattr(stock, name)
    return own is theirs or (own is not None and theirs is not None and torch.equal(own, theirs))
