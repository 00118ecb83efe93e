"""Each counter moves when its fault is planted. For two ranks."""

import torch
import torch.distributed as dist
import torch_npu

from raynpu.kernels import plain
from tests.emulator.checks import counted, ones


def check_each_kind_of_wait():
    values = ones(4)
    pinned = torch.ones(4).pin_memory()

    def on_an_event(is_covered):
        event = torch.npu.Event()
        event.record()
        if is_covered:
            values.sum().item()
        event.synchronize()

    waiting = [
        lambda: values.sum().item(),
        values.tolist,
        values.cpu,
        values.nonzero,
        torch.npu.synchronize,
        torch.npu.current_stream().synchronize,
        lambda: torch.tensor([1.0], device="npu"),
        lambda: torch.ones(4).to("npu", non_blocking=True),
        lambda: pinned.to("npu"),
        lambda: on_an_event(is_covered=False),
        lambda: on_an_event(is_covered=True),
    ]
    waits = [counted(lambda work=work: (values.add_(1), work()))["waits"] for work in waiting]
    assert waits == [1] * len(waiting), waits
    free = counted(lambda: pinned.copy_(pinned.to("npu", non_blocking=True) * 2, non_blocking=True))
    assert (free["waits"], free["host_copies"], free["operators"]) == (0, 1, 1)


def check_operators_and_their_bytes():
    values = ones(512, 512)
    assert counted(lambda: values.T[1:].detach())["operators"] == 0
    once = counted(lambda: values + values)
    twice = counted(lambda: (values + values).mul_(2))
    assert (once["operators"], once["operator_mb"], twice["operators"], twice["operator_mb"]) == (1, 3, 2, 5)
    assert counted(values.zero_)["operator_mb"] == 1


def check_the_ai_cpu():
    places = ones(4, dtype=torch.int64)
    sums = [lambda counts=counts: counts.scatter_add_(0, places, counts + 1) for counts in (places.int(), places + 0)]
    assert [counted(work)["on_ai_cpu"] for work in sums] == [0, 1]


def check_a_fused_operator_is_one_each_way():
    values = ones(2, 2, 4, 8).requires_grad_()
    weight = ones(8)
    upstream = ones(2, 2, 4, 8)

    def launches(operator):
        return counted(lambda: torch.autograd.grad(operator(), values, upstream))["launches"]

    assert launches(lambda: torch_npu.npu_rms_norm(values, weight)[0]) == {"RmsNorm": 1, "RmsNormGrad": 1}
    assert sum(launches(lambda: plain.rms_norm(values, weight, 1e-6)).values()) > 10


def check_collectives_and_what_could_hide_them():
    sent = ones(512, 512)
    other = ones(8, 8)
    hidden = counted(lambda: (dist.all_reduce(sent, async_op=True), other @ other))
    exposed = counted(lambda: (dist.all_reduce(sent), other @ other))
    found = [(each["collectives"], each["early_collectives"], each["sent_mb"]) for each in (hidden, exposed)]
    assert found == [(1, 1, 1), (1, 0, 1)]
    assert counted(lambda: dist.reduce_scatter_tensor(ones(256, 512), sent))["sent_mb"] == 0.5
