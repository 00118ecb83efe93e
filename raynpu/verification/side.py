"""One side of the comparison: a model on a device, whose weights are there only while they are needed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raynpu.accelerators.base import DTYPES, Accelerator
from raynpu.data.order import derive_seed
from raynpu.data.seeding import seeded
from raynpu.distributed.torch_private import map_tensors
from raynpu.models.routing import Routing
from raynpu.tasks.base import Task
from raynpu.verification.choices import SharedChoices, switch_off_hidden_dropout
from raynpu.verification.operators import Forms, Switchboard
from raynpu.verification.rounding import Arithmetic
from raynpu.verification.trace import Arguments, Trace, first_output_of

# The names of the model's own code, and of the task's code around the model.
MODEL = "(model)"
LOSS = "(loss)"


@dataclass(frozen=True)
class WeightedBatch:
    """A micro-batch on the host, with its part in the step."""

    data: Any
    samples: int
    seed: int
    # Each term's factor in the step's loss, and that loss's factor in the backward pass.
    term_weights: dict[str, float]
    gradient_scale: float
    # A token's weight in the experts' balancing loss.
    token_weight: float


@dataclass(frozen=True)
class Slot:
    """A parameter or a stored buffer of one module. A tied weight has a slot in each of its modules."""

    module: str
    attribute: str
    # Its name among the weights.
    name: str
    is_parameter: bool


def slots_of(model: nn.Module) -> list[Slot]:
    stored = model.state_dict(keep_vars=True)
    first_names = {tensor: name for name, tensor in [*model.named_parameters(), *model.named_buffers()]}
    slots = []
    for name, module in model.named_modules():
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            slots.append(Slot(name, attribute, first_names[parameter], is_parameter=True))
        for attribute, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if first_names[buffer] in stored:
                slots.append(Slot(name, attribute, first_names[buffer], is_parameter=False))
    return slots


class Side:
    """A task's model on one device, with a hook on each module for the trace that is being recorded.

    Args:
        task: This side's own instance of the task.
        model: Its model, with kernels from `switchboard`. Its parameters' values are dropped.
        routing: The model's routing, if it has experts.
        accelerator: The device.
        forms: The operators that the kernels stand for on this side.
        switchboard: What both sides' kernels call.
    """

    def __init__(
        self,
        task: Task,
        model: nn.Module,
        routing: Routing | None,
        accelerator: Accelerator,
        forms: Forms,
        switchboard: Switchboard,
    ) -> None:
        self.task = task
        self.model = model
        self.accelerator = accelerator
        self.forms = forms
        self.slots = slots_of(model)
        self.forwards = {name: module.forward for name, module in model.named_modules()}
        self._routing = routing
        self._switchboard = switchboard
        self._trace: Trace | None = None
        switch_off_hidden_dropout(model)
        for name, module in model.named_modules():
            for attribute, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                setattr(module, attribute, buffer.to(accelerator.device))
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(partial(self._enter, name or MODEL), with_kwargs=True, prepend=True)
                module.register_forward_hook(self._leave)
        self._unload(self.slots)

    @contextmanager
    def holding(
        self, slots: list[Slot], weights: Mapping[str, Tensor], arithmetic: Arithmetic, trace: Trace | None
    ) -> Iterator[None]:
        """Puts these weights on the device within the block. `trace` gets their gradients and the changed buffers."""
        engine = self.task.config.engine
        # ZeRO and FSDP compute with a copy of the weights in half precision.
        dtype = torch.float32 if engine.is_ddp else DTYPES[arithmetic.precision]
        self.accelerator.bind_thread()
        try:
            for slot in slots:
                module = self.model.get_submodule(slot.module)
                held = getattr(module, slot.attribute)
                values = weights[slot.name].to(dtype if slot.is_parameter and held.is_floating_point() else held.dtype)
                values = arithmetic.perturbed(values).to(self.accelerator.device, copy=True)
                if slot.is_parameter:
                    values = nn.Parameter(values, held.requires_grad)
                    if trace and values.requires_grad:
                        values.register_hook(partial(_record_gradient, trace, slot))
                setattr(module, slot.attribute, values)
            with arithmetic.on(self.accelerator):
                yield
            for slot in slots:
                if trace and not slot.is_parameter:
                    buffer = getattr(self.model.get_submodule(slot.module), slot.attribute)
                    trace.record(slot.name, buffer, _user_of(slot, trace), f"its buffer {slot.attribute}")
        finally:
            self._unload(slots)

    @contextmanager
    def computing(self, trace: Trace | None, arithmetic: Arithmetic, autocast: bool, seed: int) -> Iterator[None]:
        """Returns the context of a forward pass, which `trace` records. It may lie within another."""
        board = self._switchboard
        outer = self._trace, board.trace, board.forms
        self._trace = trace
        board.trace = trace if trace and not trace.leader else None
        board.forms = self.forms
        try:
            with ExitStack() as stack:
                stack.enter_context(seeded(seed))
                # A draw that cannot be shared differs in each trial, and so counts as noise and not as a fault.
                self.accelerator.seed(derive_seed("trial", seed, arithmetic.trial) if arithmetic.trial else seed)
                stack.enter_context(self.accelerator.autocast(arithmetic.precision if autocast else "fp32"))
                if trace:
                    stack.enter_context(SharedChoices(lambda: self._trace))
                yield
        finally:
            self._trace, board.trace, board.forms = outer

    @contextmanager
    def taking(self, batch: WeightedBatch) -> Iterator[Any]:
        """Moves a micro-batch to the device, and sets the model up for it as a training step does."""
        self.accelerator.bind_thread()
        data = map_tensors(lambda tensor: tensor.to(self.accelerator.device, copy=True), batch.data)
        with ExitStack() as stack:
            if self._routing:
                is_real = self.task.real_tokens(batch.data)
                is_real = None if is_real is None else is_real.to(self.accelerator.device)
                stack.enter_context(self._routing.watching(is_real, batch.token_weight, batch.gradient_scale))
            stack.enter_context(self.task.forward_context(self.model, data))
            yield data

    def _unload(self, slots: list[Slot]) -> None:
        for slot in slots:
            if slot.is_parameter:
                module = self.model.get_submodule(slot.module)
                held = getattr(module, slot.attribute)
                setattr(module, slot.attribute, nn.Parameter(torch.empty_like(held, device="meta"), held.requires_grad))
        # Autocast keeps each weight's copy until the outermost forward pass ends.
        torch.clear_autocast_cache()

    def _enter(self, name: str, module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Arguments:
        return self._trace.enter(name, arguments, keywords) if self._trace else (arguments, keywords)

    def _leave(self, module: nn.Module, arguments: object, output: object) -> object:
        return self._trace.leave(output) if self._trace else output


def _record_gradient(trace: Trace, slot: Slot, gradient: Tensor | None) -> None:
    if gradient is not None:
        name = f"{slot.module}.{slot.attribute}".lstrip(".")
        user = _user_of(slot, trace)
        trace.record(name, gradient, user, f"the gradient of {name}", gradient_of=first_output_of(user))


def _user_of(slot: Slot, trace: Trace) -> str:
    """Returns the module that owns the slot or, if that was never called, the nearest one around it that was."""
    name = slot.module
    while name and name not in trace.called:
        name = name.rpartition(".")[0]
    return name or (MODEL if MODEL in trace.called else LOSS)
