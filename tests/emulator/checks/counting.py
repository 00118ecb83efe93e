"""Each counter moves when its fault is planted. Run twice at once, as ``python -m ... RANK STORE_FILE``."""

import sys

import torch
import torch.distributed as dist
import torch_npu

from benchmarks.counting.counter import StepCounter
from raynpu.kernels import plain

MB = 2**20


def counted(work):
    with StepCounter() as counter:
        work()
    return counter.counts()


def ones(*shape):
    return torch.ones(shape, device="npu")


def check_each_kind_of_wait():
    values, pinned = ones(4), torch.ones(4).pin_memory()

    def on_an_event(is_covered):
        event = torch.npu.Event()
        event.record()
        if is_covered:
            values.sum().item()
        event.synchronize()

    waiting = [
        lambda: values.sum().item(),
        lambda: bool(values[0]),
        values.tolist,
        values.cpu,
        values.nonzero,
        lambda: values[values > 0],
        torch.npu.synchronize,
        torch.npu.current_stream().synchronize,
        lambda: torch.tensor([1.0], device="npu"),
        lambda: torch.ones(4).to("npu", non_blocking=True),
        lambda: pinned.to("npu"),
        lambda: on_an_event(is_covered=False),
        lambda: on_an_event(is_covered=True),
    ]
    assert [counted(work)["waits"] for work in waiting] == [1] * len(waiting)
    free = counted(lambda: pinned.copy_(pinned.to("npu", non_blocking=True) * 2, non_blocking=True))
    assert (free["waits"], free["host_copies"], free["operators"]) == (0, 1, 1)


def check_operators_and_their_bytes():
    values = ones(512, 512)
    assert counted(lambda: values.T.reshape(512, 512)[1:].detach())["operators"] == 0
    once, twice = counted(lambda: values + values), counted(lambda: (values + values).mul_(2))
    assert (once["operators"], once["operator_mb"], twice["operators"], twice["operator_mb"]) == (1, 3, 2, 5)
    assert counted(lambda: values.zero_())["operator_mb"] == 1


def check_a_fused_operator_is_one_each_way():
    values, weight, upstream = ones(2, 2, 4, 8).requires_grad_(), ones(8), ones(2, 2, 4, 8)

    def launches(operator):
        return counted(lambda: torch.autograd.grad(operator(), values, upstream))["launches"]

    fused = launches(lambda: torch_npu.npu_rms_norm(values, weight)[0])
    assert fused == {"npu::npu_rms_norm": 1, "npu::npu_rms_norm_backward": 1}
    assert sum(launches(lambda: plain.rms_norm(values, weight, 1e-6)).values()) > 10
    attention = launches(lambda: torch.nn.functional.scaled_dot_product_attention(values, upstream, upstream))
    assert attention == {"npu::npu_fusion_attention": 1, "npu::npu_fusion_attention_grad": 1}


def check_torchs_grouped_product_is_a_loop():
    def counts(groups):
        rows, weights = ones(8, 8).bfloat16(), ones(groups, 8, 8).bfloat16()
        ends = torch.arange(1, groups + 1, device="npu", dtype=torch.int32) * (8 // groups)
        found = counted(lambda: torch._grouped_mm(rows, weights.mT, ends))
        return found["operators"], found["waits"]

    assert (counts(2), counts(8)) == ((2, 1), (8, 1))


def check_peak_memory():
    at_rest = counted(lambda: None)["peak_mb"]
    assert counted(lambda: torch.empty(MB, device="npu"))["peak_mb"] - at_rest == 4


def check_collectives_and_what_could_hide_them():
    sent, other = ones(512, 512), ones(8, 8)

    def reduce_and_multiply(factor):
        dist.all_reduce(sent, async_op=True)
        return factor @ factor

    hidden, exposed = counted(lambda: reduce_and_multiply(other)), counted(lambda: reduce_and_multiply(sent))
    assert [(each["collectives"], each["early_collectives"], each["sent_mb"]) for each in (hidden, exposed)] == [
        (1, 1, 1),
        (1, 0, 1),
    ]
    assert counted(lambda: dist.reduce_scatter_tensor(ones(256, 512), sent))["sent_mb"] == 0.5


def check_torchs_sync_batch_norm_is_that_of_the_whole_batch():
    torch.manual_seed(0)
    whole, upstream, own = torch.randn(4, 3, 5, 5, requires_grad=True), torch.randn(4, 3, 5, 5), dist.get_rank()
    expected = torch.nn.BatchNorm2d(3)(whole)
    part = whole.detach().chunk(2)[own].npu().requires_grad_()
    found = torch.nn.SyncBatchNorm(3).npu()(part)
    torch.testing.assert_close(found.cpu(), expected.chunk(2)[own])
    (gradient,) = torch.autograd.grad(found, part, upstream.chunk(2)[own].npu())
    torch.testing.assert_close(gradient.cpu(), torch.autograd.grad(expected, whole, upstream)[0].chunk(2)[own])


if __name__ == "__main__":
    torch.npu.set_device(rank := int(sys.argv[1]))
    dist.init_process_group("hccl", f"file://{sys.argv[2]}", world_size=2, rank=rank)
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
    dist.destroy_process_group()
    print("all passed")
