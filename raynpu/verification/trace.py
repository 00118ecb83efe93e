"""Records the tensors that cross each module's boundary, and gives the reference the device's tensors in their place.

The device runs first, and leads. When the reference follows, each tensor that enters or leaves a module is recorded and
then replaced by the device's, and so is each gradient. Between two boundaries runs the own code of one module, which so
has the same inputs on both sides. A difference therefore stays with the module that made it.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from raynpu.distributed.torch_private import map_tensors, tree_leaves
from raynpu.verification.result import Pass
from raynpu.verification.rounding import Arithmetic

T = TypeVar("T")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Key(NamedTuple):
    """Identifies a tensor alike on both sides."""

    direction: Pass
    place: str
    # How many tensors were recorded at that place before it.
    number: int


@dataclass(frozen=True)
class Result:
    """A host copy of a tensor, with the module whose code made it."""

    values: Tensor
    module: str
    description: str
    time: int
    # For a gradient, a tensor of the forward pass without which it could not exist.
    gradient_of: Key | None = None


Results = dict[Key, Result]


def first_output_of(module: str) -> Key:
    return Key("forward", f"{module}[0]", 0)


def on_host(tensor: Tensor) -> Tensor:
    """Returns a dense copy on the host."""
    copy = tensor.detach().to("cpu", copy=True)
    return copy.to_dense() if copy.is_sparse else copy


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class Stored:
    """Nested containers whose tensors are kept on the host, to be given to a module again on either side."""

    def __init__(self, tree: object) -> None:
        self._facts = [(tensor.is_cpu, tensor.requires_grad) for tensor in tensors_in(tree)]
        self._tree = map_tensors(on_host, tree)

    def restored(self, device: torch.device, arithmetic: Arithmetic) -> Any:
        """Returns the containers with new tensors, which need a gradient where the originals did."""
        facts = iter(self._facts)

        def restore(values: Tensor) -> Tensor:
            was_on_host, requires_grad = next(facts)
            copy = arithmetic.widened(values).to("cpu" if was_on_host else device, copy=True)
            return copy.requires_grad_(requires_grad)

        return map_tensors(restore, self._tree)


class Trace:
    """One run of a part of the model on one side.

    Args:
        outermost: The name to blame for the code around the modules.
        arithmetic: How this run computes.
        leader: The device's run of the same part, if this is the reference's.
    """

    def __init__(self, outermost: str, arithmetic: Arithmetic, leader: Trace | None = None) -> None:
        self.results: Results = {}
        self.leader = leader
        self.called = {outermost}
        self.clock = itertools.count()
        self._arithmetic = arithmetic
        self._callers = [outermost]
        self._counts: Counter[tuple[str, str]] = Counter()
        self._draws: dict[Key, Tensor] = {}

    @property
    def module(self) -> str:
        """The module whose own code is running."""
        return self._callers[-1]

    def enter(self, module: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Arguments:
        """Notes the call of a module, and returns the arguments to call it with."""

        def crossed(name: object, value: T) -> T:
            forward = self.module, f"what it gives to {module}"
            return self._cross(f"{module}({name})", value, forward, (module, "the gradient of its input"))

        arguments = tuple(itertools.starmap(crossed, enumerate(arguments)))
        keywords = {name: crossed(name, value) for name, value in keywords.items()}
        self._callers.append(module)
        self.called.add(module)
        return arguments, keywords

    def leave(self, output: T) -> T:
        """Notes the end of the innermost call, and returns the output to go on with."""
        module = self._callers.pop()
        return self._cross(module, output, (module, "its output"), (self.module, f"the gradient it gives to {module}"))

    def record(self, place: str, values: Tensor, module: str, description: str, gradient_of: Key | None = None) -> Key:
        """Keeps a copy of a tensor of the forward pass or, with `gradient_of`, of the backward pass."""
        key = self._next_key("backward" if gradient_of else "forward", place)
        self.results[key] = Result(on_host(values), module, description, next(self.clock), gradient_of)
        return key

    def shared(self, own: Tensor) -> Tensor:
        """Returns the device's values of something that may rightly differ between the sides, such as a random draw."""
        key = self._next_key("forward", f"a draw in {self.module}")
        if self.leader is None:
            self._draws[key] = on_host(own)
            return own
        theirs = self.leader._draws.get(key)
        return own if theirs is None or theirs.shape != own.shape else theirs.to(own.device, own.dtype, copy=True)

    def _next_key(self, direction: Pass, place: str) -> Key:
        self._counts[direction, place] += 1
        return Key(direction, place, self._counts[direction, place] - 1)

    def _cross(self, place: str, tree: T, forward: tuple[str, str], backward: tuple[str, str]) -> T:
        """Takes the tensors of `tree` across a boundary. Each pass has a module to blame, and a description."""
        indices = itertools.count()

        def cross(tensor: Tensor) -> Tensor:
            key = self.record(f"{place}[{next(indices)}]", tensor, *forward)
            return _Boundary.apply(tensor, partial(self._passed_on, key), partial(on_gradient, key))

        def on_gradient(key: Key, gradient: Tensor) -> Tensor:
            return self._passed_on(self.record(f"{key.place}{key.number}", gradient, *backward, key), gradient)

        # Mapping builds new containers, and a module may count on filling one that it is given.
        return map_tensors(cross, tree) if tensors_in(tree) else tree

    def _passed_on(self, key: Key, own: Tensor) -> Tensor:
        """Returns a copy of the tensor, which on the reference has the device's values."""
        theirs = self.leader.results.get(key) if self.leader else None
        if theirs is None or theirs.values.shape != own.shape:
            return own.clone()
        values = theirs.values.to(own.dtype)
        return torch.empty_like(own).copy_(self._arithmetic.perturbed(values, key.direction == "backward"))


class _Boundary(torch.autograd.Function):
    """Passes a tensor through one function, and its gradient through another."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, on_values: Callable[[Tensor], Tensor], on_gradient: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.on_gradient = on_gradient
        return on_values(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # A loss that penalizes a gradient needs that gradient's own graph.
        return gradient if torch.is_grad_enabled() else ctx.on_gradient(gradient), None, None
