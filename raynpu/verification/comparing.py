"""Compares a micro-batch on the device with the reference: first all that lies outside the blocks, then each block."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raynpu.data.order import derive_seed
from raynpu.plugins import is_import_path
from raynpu.training.evaluation import in_eval_mode
from raynpu.verification.blocks import BlockCall, Gradients, NotSeparable, block_names, is_within, replacing_blocks
from raynpu.verification.operators import OperatorCall, Switchboard, setting_without
from raynpu.verification.result import Comparison
from raynpu.verification.rounding import Arithmetic, allowed_error, narrowed_products, relative_error
from raynpu.verification.side import LOSS, Side, Slot, WeightedBatch
from raynpu.verification.trace import Arguments, Key, Results, Stored, Trace, on_host

# A difference counts once this many trials have not explained it. Each decides a near tie either way.
_MOST_TRIALS = 6
# The parameters of the largest model that is compared as a whole if its blocks fail on their own.
_MOST_TO_HOLD = 2_000_000_000

# Runs a part of the model on the reference.
Follow = Callable[[Arithmetic], Results]


@dataclass
class Comparer:
    """Compares micro-batches on two sides that hold the same model."""

    device: Side
    reference: Side
    switchboard: Switchboard
    weights: Mapping[str, Tensor]
    precision: str
    reference_precision: str
    # Is told what is being compared, before each piece of work that may take long.
    on_progress: Callable[[str], None]

    def __post_init__(self) -> None:
        self.blocks = block_names(self.device)
        self.notes: list[str] = []
        self._narrowed = narrowed_products(self.device.accelerator)
        self._as_in_training = Arithmetic(self.precision)

    def compare(self, batch: WeightedBatch) -> tuple[float, list[Comparison]]:
        """Returns the micro-batch's part of the device's loss, and a comparison of each tensor."""
        can_hold_all = sum(parameter.numel() for parameter in self.device.model.parameters()) <= _MOST_TO_HOLD
        has_own_code = is_import_path(self.device.task.config.task)
        try:
            loss, outside, calls = self._compare_outside_blocks(batch)
            # The user's code may read what a block has left behind, which a block that is stood in for does not leave.
            if not (self.blocks and has_own_code and can_hold_all and any(each.differs for each in outside)):
                return loss, outside + [each for call in calls for each in self._compare_block(batch, call)]
        except Exception as error:  # The user's code may fail in any way on a block that has no weights.
            if not self.blocks or not (can_hold_all or isinstance(error, NotSeparable)):
                raise
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            self.notes.append(f"The whole model was held at once, since its blocks do not run alone: {reason}.")
        self.blocks = []
        self.switchboard.take_calls()
        return self.compare(batch)

    def reference_values(self, batch: WeightedBatch) -> Tensor:
        """Returns the task's `reference_values` of a micro-batch, as the device computes them."""
        side = self.device
        how = self._as_in_training
        with (
            side.holding(self._slots_outside_blocks(), self.weights, how, None),
            side.taking(batch) as data,
            replacing_blocks(side, self.blocks, partial(self._call_block, batch, Trace(LOSS, how), [])),
            side.computing(None, how, True, batch.seed),
            in_eval_mode(side.model),
            torch.no_grad(),
        ):
            return side.task.reference_values(side.model, data).float().cpu()

    def _slots_outside_blocks(self) -> list[Slot]:
        return [slot for slot in self.device.slots if not any(is_within(slot, block) for block in self.blocks)]

    def _compare_outside_blocks(self, batch: WeightedBatch) -> tuple[float, list[Comparison], list[BlockCall]]:
        """Takes the step on the device. Returns its loss, the comparisons outside the blocks, and the blocks' calls."""
        slots = self._slots_outside_blocks()
        weights = self._read(slots)
        leader = Trace(LOSS, self._as_in_training)
        calls: list[BlockCall] = []

        def run(side: Side, arithmetic: Arithmetic, trace: Trace, on_block: Callable[[str, Arguments], Any]) -> float:
            with (
                side.holding(slots, weights, arithmetic, trace),
                side.taking(batch) as data,
                replacing_blocks(side, self.blocks, on_block),
            ):
                with side.computing(trace, arithmetic, True, batch.seed):
                    sums = side.task.loss(side.model, data)
                terms = [sums[term].float() * weight for term, weight in batch.term_weights.items()]
                for term, value in zip(batch.term_weights, terms, strict=True):
                    trace.record(f"the term {term}", value, LOSS, f"the term {term}")
                loss = torch.stack(terms).sum()
                if loss.requires_grad:
                    (loss * batch.gradient_scale).backward()
                return loss.item()

        def follow(arithmetic: Arithmetic) -> Results:
            waiting: defaultdict[str, deque[BlockCall]] = defaultdict(deque)
            for call in calls:
                waiting[call.block].append(call)

            def stand_in(block: str, given: Arguments) -> Any:
                return waiting[block].popleft().stand_in(given, self.reference.accelerator.device, arithmetic)

            trace = Trace(LOSS, arithmetic, leader)
            run(self.reference, arithmetic, trace, stand_in)
            return trace.results

        loss = run(self.device, self._as_in_training, leader, partial(self._call_block, batch, leader, calls))
        return loss, self._compare_trace(leader, follow, "the loss"), calls

    def _call_block(
        self, batch: WeightedBatch, around: Trace, calls: list[BlockCall], block: str, given: Arguments
    ) -> Any:
        """Computes a block in the device's step without keeping its graph, and again in the backward pass."""
        side = self.device
        device = side.accelerator.device
        call = BlockCall(
            block,
            [slot for slot in side.slots if is_within(slot, block)],
            Stored(given),
            derive_seed("block", batch.seed, len(calls)),
            under_autocast=torch.is_autocast_enabled(device.type),
            with_gradients=torch.is_grad_enabled(),
        )
        calls.append(call)

        def run(direction: str) -> None:
            self.on_progress(f"the {direction} pass of {block}")
            call.times[direction] = next(around.clock)
            # Making a new model's weights draws random numbers, which are no part of the trace around the block.
            with side.computing(None, self._as_in_training, False, call.seed):
                call.run(side, self.weights, self._as_in_training, None)

        def run_backward(upstream: Gradients) -> None:
            call.upstream = [None if gradient is None else on_host(gradient) for gradient in upstream]
            run("backward")

        run("forward")
        return call.stand_in(given, device, self._as_in_training, run_backward)

    def _compare_block(self, batch: WeightedBatch, call: BlockCall) -> list[Comparison]:
        weights = self._read(call.slots)

        def run(side: Side, arithmetic: Arithmetic, leader: Trace | None) -> Trace:
            trace = Trace(call.block, arithmetic, leader)
            with side.taking(batch):
                call.run(side, weights, arithmetic, trace)
            return trace

        leader = run(self.device, self._as_in_training, None)
        found = self._compare_trace(leader, lambda how: run(self.reference, how, leader).results, call.block)
        return [replace(each, order=(call.times.get(each.direction, 0), *each.order)) for each in found]

    def _compare_trace(self, leader: Trace, follow: Follow, part: str) -> list[Comparison]:
        """Compares the modules in the trace that the device has just recorded, and each call of a fused operator."""
        calls = self.switchboard.take_calls()
        found = self._compare(leader.results, follow, part)
        return found + [each for call in calls for each in self._compare_operator(call, part)]

    def _compare_operator(self, call: OperatorCall, part: str) -> list[Comparison]:
        reference = self.reference
        found = self._compare(call.results, partial(call.repeat, reference.forms, reference.accelerator), part)
        # Where the reference has the same operator, a difference says nothing against that.
        if reference.forms is self.device.forms:
            return found
        setting = setting_without(call.name, self.device.task.config, self.device.accelerator)
        return [replace(each, operator=call.name, setting=setting) if each.differs else each for each in found]

    def _compare(self, own: Results, follow: Follow, part: str) -> list[Comparison]:
        """Compares the device's results with the reference's, and measures what rounding explains."""
        self.on_progress(f"the reference of {part}")
        expected = follow(Arithmetic(self.reference_precision))
        # Code that asks which device it is on may call other modules there. The module around those is compared.
        errors = {key: relative_error(own[key].values, expected[key].values) for key in own if key in expected}
        allowed: dict[Key, float] = dict.fromkeys(errors, 0.0)
        for trial in range(1, _MOST_TRIALS + 1):
            self.on_progress(f"the rounding of {part}")
            rounded = follow(Arithmetic(self.precision, trial, self._narrowed))
            for key in errors:
                measured = relative_error(rounded[key].values, expected[key].values) if key in rounded else 0.0
                allowed[key] = max(allowed[key], allowed_error(measured, self.precision))
            if all(error <= allowed[key] for key, error in errors.items()):
                break
        # A gradient that never arrives is as wrong as one of zeros. Those behind the first are missing because of it.
        for key, result in expected.items():
            if key not in own and result.gradient_of in own and result.values.any():
                errors[key] = 1.0
                allowed[key] = allowed_error(0.0, self.precision)
                break
        made = expected | own
        return [
            Comparison(made[key].module, key.direction, made[key].description, error, allowed[key], (made[key].time,))
            for key, error in errors.items()
        ]

    def _read(self, slots: list[Slot]) -> dict[str, Tensor]:
        return {name: self.weights[name] for name in dict.fromkeys(slot.name for slot in slots)}
