"""Moves the activations that a forward pass saves to host memory, and brings them back for the backward pass.

The copies run on streams of their own, beside the compute, and the host waits for none of them. Device memory is taken
and freed on the main stream only, after that stream has waited for the copy. So the peak does not depend on timing.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raynpu.accelerators.base import Accelerator
from raynpu.distributed.torch_private import tensor_version, view_base

# The share of a pass's activations that is on the device: the newest, and in the backward pass those needed next.
RESIDENT_SHARE = 1 / 8
# A smaller tensor is not worth a launch.
_LEAST_BYTES = 16 * 1024


class ActivationOffload:
    """Offloads the activations of the forward passes that run inside `forward_pass`."""

    def __init__(self, accelerator: Accelerator, model: nn.Module) -> None:
        self.accelerator = accelerator
        self.outward = accelerator.module.Stream()
        self.inward = accelerator.module.Stream()
        self._weights: set[torch.UntypedStorage] = set()
        self._is_past_the_layers = False
        # What the loss saves is needed again at once.
        body = getattr(model, "base_model", model)
        if body is not model:
            body.register_forward_pre_hook(lambda *_: setattr(self, "_is_past_the_layers", False))
            body.register_forward_hook(lambda *_: setattr(self, "_is_past_the_layers", True))

    def leave_gathered_weights(self, units: Sequence[Any]) -> None:
        """Keeps the weights of these FSDP units out, since FSDP frees their storage under any tensor that views it."""

        def note(unit: nn.Module, _: object) -> None:
            # A unit gathers into the same storages each time.
            hooks.pop(unit).remove()
            for weight in map(Tensor.detach, unit.parameters()):
                local = weight.to_local() if hasattr(weight, "to_local") else weight
                self._weights.add(local.untyped_storage())

        hooks = {unit: unit.register_forward_pre_hook(note) for unit in units}

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        this_pass = _Pass(self)
        self._is_past_the_layers = False

        def pack(tensor: Tensor) -> _Kept | _View:
            return this_pass.send(tensor) if self._is_worth_moving(tensor) else _Kept.of(tensor)

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.unpack()):
            try:
                yield
            finally:
                this_pass.end_forward()

    def _is_worth_moving(self, tensor: Tensor) -> bool:
        if self._is_past_the_layers or type(tensor) is not Tensor or tensor.layout != torch.strided:
            return False
        # Every layer saves the one mask of attention, which its owner keeps in any case.
        if tensor.device != self.accelerator.device or tensor.nbytes < _LEAST_BYTES or tensor.dtype == torch.bool:
            return False
        return not _is_weight(tensor) and tensor.untyped_storage() not in self._weights


class _Kept(NamedTuple):
    """A saved tensor that stays on the device."""

    tensor: Tensor
    version: int

    @classmethod
    def of(cls, tensor: Tensor) -> _Kept:
        # An operator's own output would refer to its node, in a cycle that is never collected.
        return cls(tensor if tensor.is_leaf else tensor.detach(), tensor_version(tensor))

    def unpack(self) -> Tensor:
        _check_unchanged(tensor_version(self.tensor) == self.version)
        return self.tensor


class _View(NamedTuple):
    """A saved tensor, as a view of a block that is offloaded."""

    owner: _Pass
    block: _Block
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    def unpack(self) -> Tensor:
        values = self.owner.receive(self.block)
        return values.as_strided(self.shape, self.strides, values.storage_offset() + self.offset)


class _Block:
    """A flat run of values that one or more saved tensors view. It lives as long as autograd keeps one of them."""

    def __init__(self, values: Tensor, index: int, offload: ActivationOffload) -> None:
        """Starts the copy to the host."""
        self.index = index
        self.nbytes = values.nbytes
        # None while the values are only on the host.
        self.on_device: Tensor | None = values
        self._saved_version: int | None = tensor_version(values)
        self._is_unchanged = True
        self._offload = offload
        self._main = offload.accelerator.module.current_stream()
        self._arrival: Any = None
        self._on_host = offload.accelerator.host_buffer(len(values), values.dtype)
        self._departure = self._copy(offload.outward, self._on_host, values)

    def free_device(self) -> None:
        self._note_changes()
        self._main.wait_event(self._departure)
        self.on_device = None
        self._saved_version = None

    def prefetch(self) -> None:
        """Starts the copy back, unless the values are on the device."""
        if self.on_device is None:
            self.on_device = torch.empty_like(self._on_host, device=self._offload.accelerator.device)
            self._arrival = self._copy(self._offload.inward, self.on_device, self._on_host)

    def values(self) -> Tensor:
        self.prefetch()
        self._await_arrival()
        self._note_changes()
        _check_unchanged(self._is_unchanged)
        assert self.on_device is not None
        return self.on_device

    def __del__(self) -> None:
        # The backward pass may have skipped this block, whose memory must not be reused under the copy.
        self._await_arrival()

    def _await_arrival(self) -> None:
        if self._arrival is not None:
            self._main.wait_event(self._arrival)
            self._arrival = None

    def _note_changes(self) -> None:
        if self.on_device is not None and self._saved_version is not None:
            self._is_unchanged = tensor_version(self.on_device) == self._saved_version

    def _copy(self, stream: Any, target: Tensor, source: Tensor) -> Any:
        """Queues a copy on that stream, after the main stream's work so far. Returns the event of its end."""
        stream.wait_stream(self._main)
        with self._offload.accelerator.module.stream(stream):
            target.copy_(source, non_blocking=True)
        return stream.record_event()


class _Pass:
    """The blocks of one forward pass, in the order in which it saved them."""

    def __init__(self, offload: ActivationOffload) -> None:
        self._offload = offload
        self._blocks: list[weakref.ref[_Block]] = []
        self._total_bytes = 0
        # The newest blocks, which are still on the device, by their address, size, dtype and version.
        self._resident: dict[tuple[object, ...], _Block] = {}
        self._resident_bytes = 0
        # The index and size of each block that the backward pass will need next, and the lowest index fetched so far.
        self._ahead: deque[tuple[int, int]] = deque()
        self._ahead_bytes = 0
        self._fetched_from = 0

    def send(self, tensor: Tensor) -> _View:
        """Starts to copy a tensor to the host, unless that is under way, and frees the oldest ones on the device."""
        values, offset = _flat_run(tensor.detach())
        key = values.data_ptr(), len(values), values.dtype, tensor_version(values)
        if key not in self._resident:
            self._resident[key] = _Block(values, len(self._blocks), self._offload)
            self._blocks.append(weakref.ref(self._resident[key]))
            self._total_bytes += values.nbytes
            self._resident_bytes += values.nbytes
            # The newest block's copy has had no compute to hide behind yet.
            while self._resident_bytes > RESIDENT_SHARE * self._total_bytes and len(self._resident) > 2:
                oldest = self._resident.pop(next(iter(self._resident)))
                self._resident_bytes -= oldest.nbytes
                oldest.free_device()
        return _View(self, self._resident[key], tensor.shape, tensor.stride(), offset)

    def end_forward(self) -> None:
        """Leaves the blocks that are still on the device there, for the start of the backward pass."""
        self._resident.clear()
        self._fetched_from = len(self._blocks)

    def receive(self, block: _Block) -> Tensor:
        """Returns a block's values on the device, and starts to fetch the blocks that were saved before it."""
        values = block.values()
        while self._ahead and self._ahead[0][0] >= block.index:
            self._ahead_bytes -= self._ahead.popleft()[1]
        self._fetched_from = min(self._fetched_from, block.index)
        while self._fetched_from > 0:
            if earlier := self._blocks[self._fetched_from - 1]():
                if self._ahead and self._ahead_bytes + earlier.nbytes > RESIDENT_SHARE * self._total_bytes:
                    break
                earlier.prefetch()
                self._ahead.append((earlier.index, earlier.nbytes))
                self._ahead_bytes += earlier.nbytes
            self._fetched_from -= 1
        return values


def _flat_run(tensor: Tensor) -> tuple[Tensor, int]:
    """Returns a flat view of the memory that a tensor lies in, and the tensor's offset in it."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if span <= tensor.numel():
        return tensor.as_strided((span,), (1,)), 0
    # Slices with gaps, such as a fused product's queries and keys, share one copy of the whole.
    whole = tensor.untyped_storage().nbytes() // tensor.itemsize
    return tensor.as_strided((whole,), (1,), 0), int(tensor.storage_offset())


def _is_weight(tensor: Tensor) -> bool:
    """Returns whether a tensor views a parameter, or autocast's copy of one, which autocast keeps in any case."""
    base = view_base(tensor)
    if base.grad_fn is not None and base.grad_fn.name() == "ToCopyBackward0":
        return isinstance(getattr(base.grad_fn.next_functions[0][0], "variable", None), nn.Parameter)
    return isinstance(base, nn.Parameter)


def _check_unchanged(is_unchanged: bool) -> None:
    # autograd leaves this check to whoever packs its tensors.
    if not is_unchanged:
        raise RuntimeError("A tensor that the backward pass needs has been modified by an in-place operation.")
