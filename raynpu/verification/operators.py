"""Records each call of a fused operator, so that the reference can repeat that call alone and blame the operator."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raynpu.accelerators.base import Accelerator
from raynpu.config.schema import Config
from raynpu.distributed.torch_private import map_tensors
from raynpu.kernels import plain
from raynpu.kernels.interface import Kernels
from raynpu.kernels.selection import cpu_kernels, tried_kernels
from raynpu.verification.choices import SharedChoices
from raynpu.verification.rounding import Arithmetic
from raynpu.verification.trace import Arguments, Key, Result, Results, Stored, Trace, on_host, tensors_in

Forms = Mapping[str, Callable[..., Any]]


def fused_forms(
    config: Config, accelerator: Accelerator, precision: str, wanted: Collection[str]
) -> tuple[Forms, list[str]]:
    """Returns the fused operators to verify, and a note on each that training would switch off at its start.

    One that gives wrong numbers there stays in, so that the result shows where it is wrong.
    """
    if not config.engine.fused_ops:
        return {}, []
    if accelerator.kind == "cpu":
        kernels = cpu_kernels(precision)
        return {name: getattr(kernels, name) for name in kernels.names()}, []
    forms, faults = tried_kernels(config, accelerator, precision, wanted)
    notes = []
    for name, fault in faults.items():
        if fault and fault.startswith("it fails with"):
            del forms[name]
            notes.append(f"The fused {name} is left out, as in training: {fault}.")
        elif fault:
            notes.append(f"Training would not use the fused {name}, which fails its check at start-up: {fault}.")
    return forms, notes


def plain_forms(names: Collection[str]) -> Forms:
    return {name: _linear_cross_entropy if name == "linear_cross_entropy" else getattr(plain, name) for name in names}


def _linear_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """Computes the plain form outside autocast, where the hidden states may be narrower than the weights."""
    bias = None if bias is None else bias.to(hidden.dtype)
    return plain.linear_cross_entropy(hidden, weight.to(hidden.dtype), bias, targets)


def setting_without(operator: str, config: Config, accelerator: Accelerator) -> str:
    """Returns the override that turns a fused operator off."""
    if accelerator.kind == "cpu":
        return "engine.fused_ops=false"
    return f"engine.disabled_kernels=[{','.join([*config.engine.disabled_kernels, operator])}]"


@dataclass
class OperatorCall:
    """One call of a fused operator on the device: what went in, and what came out, in both passes."""

    name: str
    module: str
    arguments: Stored
    under_autocast: bool
    # By the place of each output.
    upstream: dict[int, Tensor] = field(default_factory=dict)
    results: Results = field(default_factory=dict)

    def repeat(self, forms: Forms, accelerator: Accelerator, arithmetic: Arithmetic) -> Results:
        """Computes both passes of this call with the operator that `forms` has."""
        accelerator.bind_thread()
        device = accelerator.device

        def with_noise(tensor: Tensor) -> Tensor:
            return arithmetic.perturbed(on_host(tensor)).to(tensor.device).requires_grad_(tensor.requires_grad)

        arguments = map_tensors(with_noise, self.arguments.restored(device, arithmetic))
        trace = Trace(self.module, arithmetic)
        again = OperatorCall(self.name, self.module, self.arguments, self.under_autocast)
        with arithmetic.on(accelerator):
            precision = arithmetic.precision if self.under_autocast else "fp32"
            with accelerator.autocast(precision), SharedChoices(lambda: trace):
                outputs = tensors_in(again.watch(forms[self.name], arguments, trace))
            upstream = [
                arithmetic.perturbed(gradient.to(outputs[place].dtype), is_gradient=True).to(device)
                for place, gradient in self.upstream.items()
            ]
            torch.autograd.backward([outputs[place] for place in self.upstream], upstream)
        return again.results

    def watch(self, form: Callable[..., Any], given: Arguments, trace: Trace) -> Any:
        """Calls the operator, and records its outputs now and its gradients when they arrive."""

        def record(key: Key, description: str, values: Tensor) -> None:
            self.results[key] = Result(on_host(values), self.module, description, next(trace.clock))

        def keep_upstream(place: int, gradient: Tensor) -> None:
            self.upstream[place] = on_host(gradient)

        def watched(argument: Tensor) -> Tensor:
            number = next(numbers)
            if not (argument.requires_grad and torch.is_grad_enabled()):
                return argument
            # A view gets the gradient of this use alone.
            view = argument.view_as(argument)
            description = f"the gradient of input {number} of {self.name}"
            view.register_hook(partial(record, Key("backward", self.name, number), description))
            return view

        numbers = itertools.count(1)
        arguments, keywords = map_tensors(watched, given)
        returned = form(*arguments, **keywords)
        for place, output in enumerate(tensors_in(returned)):
            record(Key("forward", self.name, place), f"the output of {self.name}", output)
            if output.requires_grad:
                output.register_hook(partial(keep_upstream, place))
        return returned


class Switchboard:
    """Provides the kernels of both sides' models, and sends each call to the operators of the side that is running.

    The sides cannot have kernels of their own, since the rotary embedding is replaced for the whole process.
    """

    def __init__(self, names: Collection[str]) -> None:
        self.kernels = Kernels(**{name: partial(self._call, name) for name in names})
        self.forms: Forms = {}
        # The device's trace while it is being recorded, and the calls in it.
        self.trace: Trace | None = None
        self.calls: list[OperatorCall] = []

    def take_calls(self) -> list[OperatorCall]:
        calls = self.calls
        self.calls = []
        return calls

    def _call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        if self.trace is None:
            return self.forms[name](*arguments, **keywords)
        under_autocast = torch.is_autocast_enabled(tensors_in(arguments)[0].device.type)
        call = OperatorCall(name, self.trace.module, Stored((arguments, keywords)), under_autocast)
        self.calls.append(call)
        return call.watch(self.forms[name], (arguments, keywords), self.trace)
