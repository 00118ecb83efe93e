"""Runs the model's blocks apart from the rest, so that one block's weights and graph exist at a time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raynpu.distributed.torch_private import map_tensors
from raynpu.verification.rounding import Arithmetic
from raynpu.verification.side import Side, Slot
from raynpu.verification.trace import Stored, Trace, on_host, tensors_in

Gradients = Sequence[Tensor | None]


class NotSeparable(Exception):
    """A block gets an object, such as a cache, through which it may pass state to the rest of the model."""


def block_names(side: Side) -> list[str]:
    """Returns the task's outermost blocks. A single layer, such as an embedding, stays with the rest of the model."""
    blocks = {block for block in side.task.blocks(side.model) if list(block.children())}
    names = [name for name, module in side.model.named_modules() if name and module in blocks]
    return [name for name in names if not any(name.startswith(f"{outer}.") for outer in names)]


def is_within(slot: Slot, block: str) -> bool:
    return f"{slot.module}.".startswith(f"{block}.")


@dataclass
class BlockCall:
    """One call of a block in the device's step, with all that it takes to repeat the call or to stand in for it."""

    block: str
    slots: list[Slot]
    arguments: Stored
    seed: int
    under_autocast: bool
    with_gradients: bool
    # When each pass reached the block, by the clock of the trace around it.
    times: dict[str, int] = field(default_factory=dict)
    output: Stored = field(default_factory=lambda: Stored(None))
    # On the host: the gradients of the output's tensors, and those of the arguments' tensors.
    upstream: Gradients = ()
    gradients: Gradients = ()

    def run(self, side: Side, weights: Mapping[str, Tensor], arithmetic: Arithmetic, trace: Trace | None) -> None:
        """Computes the block, and its backward pass once `upstream` is known. Without a trace it keeps the results."""
        device = side.accelerator.device
        with side.holding(self.slots, weights, arithmetic, trace):
            given = self.arguments.restored(device, arithmetic)
            with (
                side.computing(trace, arithmetic, self.under_autocast, self.seed),
                torch.set_grad_enabled(self.with_gradients),
            ):
                arguments, keywords = trace.enter(self.block, *given) if trace else map_tensors(Tensor.clone, given)
                keywords = {name: _with_record_on(device, value) for name, value in keywords.items()}
                output = side.forwards[self.block](*arguments, **keywords)
                output = trace.leave(output) if trace else output
            reached = [
                (tensor, gradient.to(tensor.device, tensor.dtype))
                for tensor, gradient in zip(tensors_in(output), self.upstream, strict=False)
                if gradient is not None and tensor.requires_grad
            ]
            torch.autograd.backward([tensor for tensor, _ in reached], [gradient for _, gradient in reached])
        if trace is None:
            self.output = Stored(output)
            self.gradients = [None if tensor.grad is None else on_host(tensor.grad) for tensor in tensors_in(given)]

    def stand_in(
        self,
        given: object,
        device: torch.device,
        arithmetic: Arithmetic,
        before: Callable[[Gradients], None] | None = None,
    ) -> Any:
        """Returns the stored output, linked to the tensors of `given`. `before` precedes its backward pass."""
        output = self.output.restored(device, arithmetic)
        inputs = tensors_in(given)
        places = [(tensor.device, tensor.dtype) for tensor in inputs]
        needs_gradient = [tensor.requires_grad for tensor in tensors_in(output)]

        def backward(upstream: Gradients) -> Gradients:
            if before:
                before(upstream)
            pairs = zip(self.gradients, places, strict=True)
            return [None if gradient is None else gradient.to(*place) for gradient, place in pairs]

        # The block's weights need gradients even where its inputs do not.
        anchor = torch.zeros((), device=device, requires_grad=True)
        linked = zip(_Link.apply(tensors_in(output), backward, anchor, *inputs), needs_gradient, strict=True)
        tensors = (tensor if is_needed else tensor.detach() for tensor, is_needed in linked)
        return map_tensors(lambda _: next(tensors), output)


@contextmanager
def replacing_blocks(side: Side, blocks: list[str], forward: Callable[..., Any]) -> Iterator[None]:
    """Has each block call `forward` with its name, its arguments and its keywords."""

    def replaced(name: str, *arguments: object, **keywords: object) -> Any:
        if not _is_inert((*arguments, *keywords.values())):
            raise NotSeparable(f"{name} is given an object that it may change")
        return forward(name, (arguments, keywords))

    modules = {name: side.model.get_submodule(name) for name in blocks}
    own = {name: vars(module).get("forward") for name, module in modules.items()}
    for name, module in modules.items():
        module.forward = partial(replaced, name)
    try:
        yield
    finally:
        for name, module in modules.items():
            del module.forward
            if earlier := own[name]:
                module.forward = earlier


def _is_inert(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_inert, value))
    return _is_our_record(value) or isinstance(value, Tensor | np.ndarray | int | float | str | torch.dtype | None)


def _is_our_record(value: object) -> bool:
    """Returns whether it is one of raynpu's descriptions of a batch, such as its documents, which no block changes."""
    return type(value).__module__.startswith("raynpu.")


def _with_record_on(device: torch.device, value: object) -> object:
    """Copies one of raynpu's records with its tensors on the device. Any other value stays as it is."""
    if not _is_our_record(value):
        return value
    moved = copy.copy(value)
    vars(moved).update(map_tensors(lambda tensor: tensor.to(device), vars(value)))
    return moved


class _Link(torch.autograd.Function):
    """Returns given outputs, and gets the inputs' gradients from a function."""

    @staticmethod
    def forward(
        ctx: Any, outputs: list[Tensor], backward: Callable[[Gradients], Gradients], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.gradients_for = backward
        return tuple(output.detach().clone() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.gradients_for(upstream)
