"""HCCL's collectives. Their arguments are those that `cann/hccl.cpp` passes on. A sum is taken in the ranks' order."""

from functools import reduce

import torch

from emulated_chip import faults
from emulated_chip.links import Links
from emulated_chip.memory import tensor_at

# By the values of HcclDataType and HcclReduceOp.
HCCL_TYPES = {
    0: torch.int8,
    1: torch.int16,
    2: torch.int32,
    3: torch.float16,
    4: torch.float32,
    5: torch.int64,
    7: torch.uint8,
    10: torch.float64,
    11: torch.bfloat16,
}
_REDUCTIONS = [torch.add, torch.mul, torch.maximum, torch.minimum]
_links = {}


def connect(communicator):
    _links[tuple(communicator)] = Links(*communicator)


def all_reduce(links, dtype, count, source, target, how):
    parts = _to_all(links, ("all-reduce", dtype, count, how), [_at(source, dtype, count)] * links.size)
    _deliver(reduce(_REDUCTIONS[how], parts), target)


def reduce_to_root(links, dtype, count, source, target, how, root):
    own = _at(source, dtype, count)
    parts = _to_all(links, ("reduce", dtype, count, how, root), [own[: count * (rank == root)] for rank in _all(links)])
    if links.rank == root:
        _deliver(reduce(_REDUCTIONS[how], parts), target)


def reduce_scatter(links, dtype, count, source, target, how):
    parts = _to_all(links, ("reduce-scatter", dtype, count, how), _rows(links, source, dtype, count))
    _deliver(reduce(_REDUCTIONS[how], parts), target)


def all_gather(links, dtype, count, source, target):
    _deliver(torch.cat(_to_all(links, ("all-gather", dtype, count), [_at(source, dtype, count)] * links.size)), target)


def broadcast(links, dtype, count, data, root):
    own = _at(data, dtype, count if links.rank == root else 0)
    parts = _to_all(links, ("broadcast", dtype, count, root), [own] * links.size)
    if links.rank != root:
        _deliver(parts[root], data)


def scatter(links, dtype, count, source, target, root):
    rows = _rows(links, source, dtype, count if links.rank == root else 0)
    _deliver(_to_all(links, ("scatter", dtype, count, root), rows)[root], target)


def all_to_all(links, dtype, count, source, target):
    _deliver(torch.cat(_to_all(links, ("all-to-all", dtype, count), _rows(links, source, dtype, count))), target)


def uneven_all_to_all(links, dtype, sent, source, sent_at, received, target, received_at):
    size = HCCL_TYPES[dtype].itemsize
    outgoing = [_at(source + start * size, dtype, count) for count, start in zip(sent, sent_at, strict=True)]
    parts = _to_all(links, ("uneven all-to-all", dtype), outgoing)
    if [len(part) for part in parts] != received:
        raise ConnectionError(f"EI0005: Rank {links.rank} expects {received}, which the others do not send.")
    for part, start in zip(parts, received_at, strict=True):
        _deliver(part, target + start * size)


def send_and_receive(links, sends, receives):
    """Each is a type, a count, an address and a peer. A send ends only once its peer receives."""
    for peer in sorted({item[3] for item in sends + receives}):
        # Both ranks take the lower one's sends first.
        ours = [(links.rank, item) for item in sends] + [(peer, item) for item in receives]
        for sender, (dtype, count, address, other) in sorted(ours, key=lambda pair: pair[0]):
            if other == peer:
                outgoing = {peer: _at(address, dtype, count if sender == links.rank else 0)}
                arrived = links.exchange(("send", sender, dtype, count), outgoing)[peer]
                _deliver(arrived, address)


def _all(links):
    return range(links.size)


def _at(address, dtype, count):
    return tensor_at(address, HCCL_TYPES[dtype], [count])


def _rows(links, address, dtype, count):
    return _at(address, dtype, links.size * count).view(links.size, count).unbind()


def _to_all(links, label, parts):
    return list(links.exchange(label, dict(enumerate(parts))).values())


def _deliver(values, address):
    faults.spoil_received(tensor_at(address, values.dtype, values.shape).copy_(values))


def _on_its_links(collective):
    def run(communicator, *arguments):
        faults.delay_if_slow()
        collective(_links[tuple(communicator)], *arguments)

    return run


COLLECTIVES = {
    "HcclConnect": connect,
    "HcclAllReduce": _on_its_links(all_reduce),
    "HcclReduce": _on_its_links(reduce_to_root),
    "HcclReduceScatter": _on_its_links(reduce_scatter),
    "HcclAllGather": _on_its_links(all_gather),
    "HcclBroadcast": _on_its_links(broadcast),
    "HcclScatter": _on_its_links(scatter),
    "HcclAlltoAll": _on_its_links(all_to_all),
    "HcclAlltoAllV": _on_its_links(uneven_all_to_all),
    "HcclSend": _on_its_links(lambda links, *item: send_and_receive(links, [item], [])),
    "HcclRecv": _on_its_links(lambda links, *item: send_and_receive(links, [], [item])),
    "HcclBatchSendRecv": _on_its_links(send_and_receive),
}
