"""Builds a model that is too large to hold: its parameters start on the meta device, and are filled one at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook


class LazyWeights(Mapping[str, Tensor]):
    """A state dict that creates or reads a tensor at each access, and caches none."""

    def __init__(self, names: Iterable[str], load: Callable[[str], Tensor]) -> None:
        self._names = dict.fromkeys(names)
        self._load = load

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise KeyError(name)
        return self._load(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class RowWeights(LazyWeights):
    """Lazy weights with known shapes, which can read a range of a tensor's rows, such as some of a layer's experts."""

    def __init__(self, shapes: Mapping[str, Sequence[int]], load: Callable[[str, range | None], Tensor]) -> None:
        """`load` takes a tensor's name and the rows to read, or None for the whole tensor."""
        super().__init__(shapes, lambda name: load(name, None))
        self.shapes = {name: tuple(shape) for name, shape in shapes.items()}
        self._load_rows = load

    def rows(self, name: str, rows: range) -> Tensor:
        """Reads a range of the tensor's first axis. A scalar is returned whole."""
        return self._load_rows(name, rows if self.shapes[name] else None)


def meta_init() -> AbstractContextManager[object]:
    """Returns a context in which new modules get their parameters on the meta device, and their buffers as usual."""

    def without_values(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    return register_module_parameter_registration_hook(without_values)  # type: ignore[arg-type]


def materialize(parameter: Tensor, values: Tensor) -> None:
    """Replaces a parameter's data by `values`. It stays the same object, so that tied weights stay tied."""
    filled = nn.Parameter(values, parameter.requires_grad)
    # The swap exchanges the attributes too.
    vars(filled).update(vars(parameter))
    torch.utils.swap_tensors(parameter, filled)


def allocate(parameters: Iterable[Tensor], device: torch.device | str) -> None:
    """Replaces the data of each meta parameter by zeros on the device."""
    for parameter in parameters:
        if parameter.is_meta:
            materialize(parameter, torch.zeros(parameter.shape, dtype=parameter.dtype, device=device))


def move_to_meta(model: nn.Module) -> nn.Module:
    """Moves the parameters to the meta device. `model.to("meta")` would untie them."""
    if isinstance(model, nn.Module):
        stand_ins = {p: nn.Parameter(p.detach().to("meta"), p.requires_grad) for p in model.parameters()}
        for name, parameter in list(model.named_parameters(remove_duplicate=False)):
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, stand_ins[parameter])
    return model
