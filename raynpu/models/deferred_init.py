"""Keeps a model's parameters on the meta device while the user's code changes that model.

A parameter gets its first values at the moment that the code reads or writes them. So `nn.init.zeros_`, `deepcopy` and
`load_state_dict` do what they do on any model, and the parameters that nothing touches take no memory.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from raynpu.distributed.meta_init import LazyWeights, materialize
from raynpu.distributed.torch_private import tree_leaves
from raynpu.errors import InputError

_NEEDS_NO_VALUES = {
    *("shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "dtype", "is_floating_point", "layout"),
    *("requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf", "__hash__"),
}


class DeferredInit(TorchFunctionMode):
    """A torch function mode that materializes each deferred parameter when it is first read or written."""

    def __init__(self) -> None:
        super().__init__()
        # By each parameter's id: the parameter, and the weights and the name under which its values are found.
        self._deferred: dict[int, tuple[Tensor, Mapping[str, Tensor], str]] = {}

    def defer(self, model: nn.Module, initial: Mapping[str, Tensor]) -> None:
        """Registers the model's parameters, with the initial weights that they are to get."""
        self._deferred |= {id(parameter): (parameter, initial, name) for name, parameter in model.named_parameters()}

    def first_weights(self, model: nn.Module) -> LazyWeights:
        """Returns the initial weights, by the names that the parameters have in the changed model."""
        loaders = {name: self._loader_of(name, parameter) for name, parameter in model.named_parameters()}
        return LazyWeights(loaders, lambda name: loaders[name]())

    def _loader_of(self, name: str, parameter: Tensor) -> Callable[[], Tensor]:
        if id(parameter) in self._deferred:
            _, initial, stock_name = self._deferred[id(parameter)]
            return lambda: initial[stock_name]
        if parameter.is_meta:
            raise InputError(
                f"build_model leaves {name} without values. To copy a weight, use its `.detach().clone()`."
            )
        values = parameter.detach()
        return lambda: values

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        touched = [leaf for leaf in tree_leaves((args, kwargs)) if id(leaf) in self._deferred]
        name = _name_of(function) if touched else None
        if name == "device":
            return torch.device("cpu")
        if name not in _NEEDS_NO_VALUES:
            for key in dict.fromkeys(map(id, touched)):
                parameter, initial, stock_name = self._deferred.pop(key)
                materialize(parameter, initial[stock_name])
        return function(*args, **kwargs)


def _name_of(function: Any) -> str:
    """Returns the name of a torch function, or of the tensor property whose `__get__` or `__set__` it is."""
    name = getattr(function, "__name__", "")
    return str(getattr(function.__self__, "__name__", "")) if name in ("__get__", "__set__") else name
