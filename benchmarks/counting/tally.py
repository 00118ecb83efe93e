"""Adds up a recording of what torch_npu has asked of the emulated CANN."""

import math
from collections import Counter, defaultdict

import torch
from emulated_chip.collectives import HCCL_TYPES
from emulated_chip.operators import OPERATORS
from emulated_chip.operators.registry import Changed, Out
from torch.utils._pytree import tree_leaves

PRODUCTS = {"Mm", "Matmul", "Addmm", "BatchMatMul", "Convolution", "ConvolutionBackward", "GroupedMatmulV5"}
_FROM_THE_HOST = 1
_WITHIN_THE_DEVICE = 3
_COMPRESSED_MASK = (2048, 2048)
# The types for which Atlas A2 has no kernel on its AI Cores, from hicann's ops-math and ops-nn. Nor has it for fp64.
_ON_THE_AI_CPU = {
    **dict.fromkeys(["ScatterAdd", "Cumsum", "FloorDivide", "FloorDivides"], (torch.int64,)),
    **dict.fromkeys(["Scatter", "ScatterValue", "InplaceScatter", "InplaceScatterValue"], (torch.int64,)),
    "Sort": (torch.int32, torch.int64),
}


class Tally:
    def __init__(self, recording):
        self.launches = Counter()
        self.bytes = Counter()
        self.sent = Counter()
        self.on_ai_cpu = Counter()
        self.waits = self.host_copies = self.collectives = 0
        # For each stream and event, the numbers of the collectives that it comes after.
        self._follows = defaultdict(set)
        self._early = set()
        # The bytes that each uneven all-to-all sends, by its number among the collectives.
        self._all_to_all = {}
        for stream, (name, *arguments) in recording:
            if name in OPERATORS:
                self._add_operator(stream, name, arguments)
            elif name.startswith("Hccl"):
                self._add_collective(stream, name, arguments)
            else:
                self._add_other(stream, name, arguments)

    def counts(self):
        return {
            "waits": self.waits,
            "operators": self.launches.total(),
            "operator_mb": self.bytes.total() / 2**20,
            "on_ai_cpu": self.on_ai_cpu.total(),
            "host_copies": self.host_copies,
            "collectives": self.collectives,
            "early_collectives": len(self._early),
            "early_all_to_all_share": self._early_all_to_all_share(),
            "sent_mb": self.sent.total() / 2**20,
            "launches": dict(self.launches.most_common()),
            "bytes": dict(self.bytes.most_common()),
            "sent": dict(self.sent),
            "ai_cpu": dict(self.on_ai_cpu),
        }

    def _early_all_to_all_share(self):
        early = sum(size for number, size in self._all_to_all.items() if number in self._early)
        return early / max(sum(self._all_to_all.values()), 1)

    def _add_operator(self, stream, name, arguments):
        self.launches[name] += 1
        self.bytes[name] += _bytes_moved(OPERATORS[name].parameters, arguments)
        if _tensors(arguments)[0].dtype in (torch.float64, *_ON_THE_AI_CPU.get(name, ())):
            self.on_ai_cpu[name] += 1
        if name in PRODUCTS:
            self._early |= set(range(self.collectives)) - self._follows[stream]

    def _add_collective(self, stream, name, arguments):
        self._follows[stream].add(self.collectives)
        if name == "HcclAlltoAllV":
            self._all_to_all[self.collectives] = _bytes_sent(name, *arguments)
        self.collectives += 1
        self.sent[name] += _bytes_sent(name, *arguments)

    def _add_other(self, stream, name, arguments):
        match name, *arguments:
            case ["wait"]:
                self.waits += 1
            case "event", event:
                self._follows[event] = set(self._follows[stream])
            case "after event", event:
                self._follows[stream] |= self._follows[event]
            case "copy", kind, size:
                self.host_copies += kind == _FROM_THE_HOST
                if kind == _WITHIN_THE_DEVICE:
                    self.launches["copy"] += 1
                    self.bytes["copy"] += 2 * size


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if torch.is_tensor(leaf)]


def _size(values):
    """An expanded axis takes no memory."""
    return sum(
        tensor.itemsize * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in _tensors(values)
    )


def _bytes_moved(parameters, arguments):
    """Each input is read once, and each output written once."""
    given = list(zip(parameters, arguments, strict=True))
    total = 0
    for parameter, value in given:
        if parameter.name == "table":
            # Only what is looked up is read.
            total += _size([out for other, out in given if other.annotation is Out])
        # Attention consults only the tiles of this mask that lie on the diagonal.
        elif parameter.name != "mask" or getattr(value, "shape", None) != _COMPRESSED_MASK:
            total += _size(value) * (2 if parameter.annotation is Changed and parameter.name != "out" else 1)
    return total


def _bytes_sent(name, communicator, dtype, count, *_):
    """By one rank, where collectives go round a ring."""
    _, ranks, rank = communicator
    if name == "HcclAlltoAllV":
        return (sum(count) - count[rank]) * HCCL_TYPES[dtype].itemsize
    to_others = 1 - 1 / ranks
    times = {"HcclAllReduce": 2 * to_others, "HcclBroadcast": to_others, "HcclReduce": to_others}
    times |= {"HcclSend": 1, "HcclRecv": 0}
    return count * HCCL_TYPES[dtype].itemsize * times.get(name, ranks - 1)
