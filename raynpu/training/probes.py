"""Measures the size of each module's output, of that output's gradient, and of each weight's gradient."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from raynpu.distributed.torch_private import tree_leaves

Kind = Literal["output", "gradient", "weight's gradient"]
# Stands in place of a module's name for the task's loss.
LOSS = "the loss"


class Probe(NamedTuple):
    """A place in a replay at which a tensor was measured."""

    # A module's name, or for a weight's gradient the parameter's.
    name: str
    kind: Kind
    # How often this place had been measured before.
    repeat: int

    def __str__(self) -> str:
        if self.name == LOSS:
            return LOSS
        name = self.name or "the model"
        return f"the gradient of {name}" if self.kind != "output" else f"the output of {name}"


class Reading(NamedTuple):
    """The Euclidean norm of a tensor."""

    # One norm for each sample if the tensor has a row for each, and otherwise a single one.
    norms: list[float]
    # The share by which rounding each element to its dtype may have changed the norm.
    rounding: float
    micro_batch: int

    @property
    def norm(self) -> float:
        return math.hypot(*self.norms)


class Probes:
    """Measures a model during replays. No reading makes the host wait until `readings` is called."""

    def __init__(self, model: nn.Module, unmeasured_weights: Collection[str] = ()) -> None:
        self._model = model
        self._unmeasured_weights = unmeasured_weights
        self._taken: dict[Probe, tuple[Tensor, float, int]] = {}
        self._repeats: Counter[tuple[str, Kind]] = Counter()
        self._hooked_weights: set[int] = set()
        self._hooks = ExitStack()
        self._micro_batch = 0
        self._samples = 0

    @contextmanager
    def attached(self) -> Iterator[None]:
        with self._hooks:
            for name, module in self._model.named_modules():
                # TorchScript takes no hooks.
                if not isinstance(module, torch.jit.ScriptModule):
                    self._hooks.enter_context(module.register_forward_pre_hook(partial(self._before, name)))
                    self._hooks.enter_context(module.register_forward_hook(partial(self._after, name)))
            yield

    def begin_micro_batch(self, index: int, samples: int) -> None:
        self._micro_batch = index
        self._samples = samples

    def measure_loss(self, loss: Tensor) -> None:
        self._measure(LOSS, "output", self._micro_batch, loss)

    def readings(self) -> dict[Probe, Reading]:
        """Returns the readings in the order in which they were taken."""
        taken = self._taken
        values = iter(torch.cat([norms for norms, *_ in taken.values()]).tolist() if taken else ())
        return {
            probe: Reading(list(islice(values, len(norms))), rounding, micro_batch)
            for probe, (norms, rounding, micro_batch) in taken.items()
        }

    def _before(self, name: str, module: nn.Module, inputs: object) -> None:
        # Only now has FSDP put the gathered weights in place, whose gradients are this rank's own.
        for weight_name, weight in module.named_parameters(name, recurse=False):
            # A bias's gradient may be nothing but rounding errors, as it is before a BatchNorm.
            is_wanted = weight.requires_grad and weight.ndim > 1 and weight_name not in self._unmeasured_weights
            if is_wanted and id(weight) not in self._hooked_weights:
                self._hooked_weights.add(id(weight))
                self._hooks.enter_context(weight.register_hook(partial(self._measure_weight, weight_name)))

    def _after(self, name: str, module: nn.Module, inputs: object, outputs: object) -> None:
        floats = (leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor) and leaf.is_floating_point())
        if (output := next(floats, None)) is not None:
            self._measure(name, "output", self._micro_batch, output)
            # A hook on a leaf would outlast the replay.
            if output.grad_fn is not None:
                output.register_hook(partial(self._measure, name, "gradient", self._micro_batch))

    def _measure_weight(self, name: str, gradient: Tensor | None) -> None:
        self._measure(name, "weight's gradient", self._micro_batch, gradient)

    @torch.no_grad()
    def _measure(self, name: str, kind: Kind, micro_batch: int, values: Tensor | None) -> None:
        values = values.to_local() if isinstance(values, DTensor) else values
        if values is None or not values.numel() or values.layout != torch.strided or values.is_meta:
            return
        has_rows = kind != "weight's gradient" and values.ndim > 1 and len(values) == self._samples
        axes = tuple(range(has_rows, values.ndim)) or None
        wide = torch.promote_types(values.dtype, torch.float32)
        norms = torch.linalg.vector_norm(values, dim=axes, dtype=wide).float().reshape(-1)
        rounding = torch.finfo(values.dtype).eps / math.sqrt(values.numel())
        probe = Probe(name, kind, self._repeats[name, kind])
        self._repeats[name, kind] += 1
        self._taken[probe] = norms.to(self._device_of_readings(norms)), rounding, micro_batch

    def _device_of_readings(self, norms: Tensor) -> torch.device:
        """Returns the first reading's device. A module of the user's may return a tensor on the host."""
        return next((first.device for first, *_ in self._taken.values()), norms.device)
