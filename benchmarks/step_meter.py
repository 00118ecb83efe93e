"""A callback that measures one steady step of a CPU rank: the bytes that it sends, and its peak memory."""

import ctypes
import gc
import json
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import raynpu

MEASURED_STEP = 3


_MALLINFO = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _MALLINFO]


_mallinfo = ctypes.CDLL(None).mallinfo2
_mallinfo.restype = _MallocInfo


def allocated():
    info = _mallinfo()
    return info.uordblks + info.hblkhd


def in_tensors():
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def bytes_sent(name, arguments):
    """By one rank, where collectives go round a ring."""
    group = dist.ProcessGroup.unbox(next(each for each in arguments if isinstance(each, torch.ScriptObject)))
    to_others = 1 - 1 / group.size()

    def size(index):
        return sum(tensor.nbytes for tensor in tree_leaves(arguments[index]))

    if name == "alltoall_base_":
        lengths = arguments[4]
        return size(1) * (1 - lengths[group.rank()] / max(sum(lengths), 1) if lengths else to_others)
    return {
        "_allgather_base_": lambda: size(0) * to_others,
        "_reduce_scatter_base_": lambda: size(1) * to_others,
        "allreduce_": lambda: 2 * size(0) * to_others,
        "allgather_": lambda: size(0) * to_others,
        "broadcast_": lambda: size(0) * to_others,
        "reduce_": lambda: size(0) * to_others,
        "send": lambda: size(0),
        "recv_": lambda: 0,
    }[name]()


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sent = self.peak = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "c10d":
            self.sent += bytes_sent(operator.__name__.partition(".")[0], arguments)
        result = operator(*arguments, **(keywords or {}))
        self.peak = max(self.peak, allocated())
        return result


class StepMeter(raynpu.Callback):
    def __init__(self, folder):
        self.folder = Path(folder)
        self.counter = Counter()

    def after_step(self, run):
        # One step earlier, so that what the counter itself imports is not measured.
        if run.step == MEASURED_STEP - 2:
            self.counter.__enter__()
        elif run.step == MEASURED_STEP - 1:
            self.state = in_tensors()
            self.at_rest = allocated()
            self.counter.sent = self.counter.peak = 0
        elif run.step == MEASURED_STEP:
            self.counter.__exit__(None, None, None)
            passing = self.counter.peak - self.at_rest
            sizes = {"sent": self.counter.sent, "passing": passing, "peak": self.state + passing}
            (self.folder / f"{run.rank}.json").write_text(
                json.dumps({name: size / 2**20 for name, size in sizes.items()})
            )
