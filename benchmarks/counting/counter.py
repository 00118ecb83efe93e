"""Counts at the dispatcher, which the process group's collectives pass through too. For the emulated NPU only."""

import json
import math
import os
from collections import Counter
from pathlib import Path

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import raynpu
from benchmarks.counting.works import COUNTED_STEP
from benchmarks.step_meter import bytes_sent

# These launch nothing, although they are no views.
_WITHOUT_KERNEL = {"_unsafe_view", "_reshape_alias", "unsafe_split", "set_", "resize_", "record_stream", "is_pinned"}
_WITHOUT_KERNEL |= {"_has_compatible_shallow_copy_type", "as_strided_", "squeeze_", "unsqueeze_", "transpose_", "t_"}
# The host needs their values, or the size of their result.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive"}
_PRODUCTS = {"mm", "addmm", "bmm", "convolution", "convolution_backward", "npu_grouped_matmul", "_grouped_mm"}
# Of their first argument these read nothing, and the others only what they return.
_NOT_READING = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}
_LOOKING_UP = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}
_COMPRESSED_MASK = (2048, 2048)


class StepCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.reset()

    def reset(self):
        self.launches, self.bytes, self.sent = Counter(), Counter(), Counter()
        self.collectives = self.early_collectives = self.host_copies = self.host_collectives = 0
        # For each collective whose result no one has used yet, the storages that it works on.
        self._in_flight = []
        self._earlier_waits = torch.ops.emulated_npu.count_waits()
        torch.npu.reset_peak_memory_stats()

    def counts(self):
        return {
            "waits": torch.ops.emulated_npu.count_waits() - self._earlier_waits,
            "operators": self.launches.total(),
            "operator_mb": self.bytes.total() / 2**20,
            "host_copies": self.host_copies,
            "collectives": self.collectives,
            "early_collectives": self.early_collectives,
            "host_collectives": self.host_collectives,
            "sent_mb": self.sent.total() / 2**20,
            "peak_mb": torch.npu.max_memory_allocated() / 2**20,
            "launches": dict(self.launches.most_common()),
            "bytes": dict(self.bytes.most_common()),
            "sent": dict(self.sent),
        }

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if any(hasattr(kind, "to_local") for kind in types):
            # A DTensor comes back here with its local tensors.
            return NotImplemented
        if operator is torch.ops.aten._grouped_mm.default and _on_device(arguments):
            # torch_npu has no kernel for it, which leaves torch's loop over the groups.
            with self:
                return operator._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *arguments, **(keywords or {}))
        result = operator(*arguments, **(keywords or {}))
        names = (argument.name for argument in operator._schema.arguments)
        named, name = dict(zip(names, arguments, strict=False)) | (keywords or {}), operator.__name__.partition(".")[0]
        tensors = _on_device((named, result))
        if operator.namespace == "c10d":
            self._count_collective(name, arguments, tensors)
        elif tensors and name == "lift_fresh":
            # torch.tensor(..., device=...) has copied it, out of the dispatcher's sight.
            self._count_transfer(named["self"].new_empty(0, device="cpu"), non_blocking=False)
        elif tensors and name in ("copy_", "_to_copy", "to") and _crosses(named, result):
            self._count_transfer(named.get("src", named["self"]), named.get("non_blocking"))
        elif tensors and not (operator.is_view or name in _WITHOUT_KERNEL or "empty" in name):
            self._count_launch(operator, name, named, result)
        return result

    def _count_transfer(self, source, non_blocking):
        self.host_copies += source.is_cpu
        if not non_blocking or (source.is_cpu and not source.is_pinned()):
            torch.ops.emulated_npu.await_work()

    def _count_launch(self, operator, name, named, result):
        if _waits(name, named):
            torch.ops.emulated_npu.await_work()
        if name == "_local_scalar_dense":
            return
        self.launches[operator.name()] += 1
        self.bytes[operator.name()] += _bytes_moved(operator, name, named, result)
        if not torch.npu.streams.is_on_side_stream():
            used = _storages(_on_device(named))
            self._in_flight = [storages for storages in self._in_flight if not storages & used]
            if name in _PRODUCTS:
                self.early_collectives += len(self._in_flight)
                self._in_flight = []

    def _count_collective(self, name, arguments, tensors):
        if not tensors:
            self.host_collectives += 1
            return
        self.collectives += 1
        self.sent[name] += bytes_sent(name, arguments)
        self._in_flight.append(_storages(tensors))


def _on_device(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and leaf.device.type == "npu"]


def _storages(tensors):
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}


def _crosses(named, result):
    return named.get("src", named["self"]).device != result.device


def _waits(name, named):
    if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        return any(index is not None and index.dtype == torch.bool for index in named["indices"])
    return name in _WAITING or (name == "repeat_interleave" and named.get("output_size") is None)


def _bytes_moved(operator, name, named, result):
    """Each argument is read once, and each result written once."""
    first, *_ = arguments = operator._schema.arguments
    changed = [each for each in arguments if each.is_write]
    unread = {each.name for each in changed if each.kwarg_only}
    if name in _NOT_READING | _LOOKING_UP or name.endswith("_like") or name.startswith("new_"):
        unread.add(first.name)
    # Attention consults only the tiles of this mask that lie on the diagonal.
    if getattr(named.get("atten_mask"), "shape", None) == _COMPRESSED_MASK:
        unread.add("atten_mask")
    written = _size([named.get(each.name) for each in changed] if changed else result)
    read = _size([value for key, value in named.items() if key not in unread])
    return read + written * (2 if name in _LOOKING_UP else 1)


def _size(values):
    """An expanded axis takes no memory."""
    return sum(
        tensor.itemsize * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in _on_device(values)
    )


def count_a_step(path):
    """From one update to the next, whoever's loop it is. Rank 0 writes the counts to `path`."""
    counter, updates = StepCounter(), 0

    def after_update(*_):
        nonlocal updates
        # ZeRO updates its groups one by one.
        if updates and not any(name.partition("::")[2] in _PRODUCTS for name in counter.launches):
            return
        updates += 1
        if updates == 1:
            counter.__enter__()
        elif updates == COUNTED_STEP:
            counter.__exit__(None, None, None)
            hook.remove()
            if os.environ["RANK"] == "0":
                Path(path).write_text(json.dumps(counter.counts()))
        counter.reset()

    hook = register_optimizer_step_post_hook(after_update)


class CountAStep(raynpu.Callback):
    def __init__(self, path):
        self.path = path

    def before_training(self, run):
        count_a_step(self.path)
