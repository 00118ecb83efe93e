"""The emulated HCCL, and raynpu's BatchNorm over it. The self-test checks the values of each collective."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from raynpu.distributed import batch_norm
from tests.emulator.checks import counted, on_npu

RANK = dist.get_rank()


def _all_reduced(tensor, how=dist.ReduceOp.SUM):
    dist.all_reduce(tensor, how)
    return tensor.tolist()


def check_reductions():
    assert _all_reduced(on_npu(RANK + 1)) == [3] and _all_reduced(on_npu(RANK + 1), dist.ReduceOp.MAX) == [2]
    dist.reduce(total := on_npu(RANK + 1), dst=1)
    assert total.item() == [1, 3][RANK]
    with pytest.raises(RuntimeError, match="Unsupported data type"):
        _all_reduced(torch.ones(1, dtype=torch.float64).npu().view(torch.uint8).view(torch.float64))


def check_a_corrupt_rank_gets_one_wrong_element():
    with mock.patch.dict(os.environ, EMULATED_NPU_CORRUPT_RANK="1"):
        assert sum(value != 2 for value in _all_reduced(on_npu(1, 1))) == RANK


def check_batch_norm_is_that_of_the_whole_batch():
    torch.manual_seed(0)
    for dtype, tolerance, rows in (
        (torch.float32, 1e-5, (3, 1)),
        (torch.bfloat16, 2e-2, (2, 2)),
        (torch.float32, 1e-5, (4, 0)),
    ):
        whole, upstream = (torch.randn(4, 3, 5, 5).to(dtype).float() for _ in range(2))
        reference = torch.nn.BatchNorm2d(3)
        norm = copy.deepcopy(reference).npu()
        (expected := reference(whole.requires_grad_())).backward(upstream)
        # A filler has values, and no gradient comes back to them.
        batch_norm.mark_filler([norm], rows[RANK] == 0, 0 in rows)
        own = slice(0, 1) if norm.is_filler else slice(rows[0] * RANK, rows[0] * RANK + rows[RANK])
        part = whole.detach()[own].to("npu", dtype).requires_grad_()
        found = batch_norm.normalize(part, norm, 2)
        found.backward(upstream[own].to("npu", dtype) * (not norm.is_filler))
        dist.all_reduce(norm.weight.grad)
        pairs = [(found, expected[own]), (part.grad, whole.grad[own] * (not norm.is_filler))]
        pairs += [(norm.weight.grad, reference.weight.grad), (norm.running_var, reference.running_var)]
        for one, other in pairs:
            torch.testing.assert_close(one.cpu().float(), other, atol=tolerance, rtol=tolerance)
        assert counted(lambda part=part, norm=norm: batch_norm.normalize(part, norm, 2))["waits"] == 0


def check_batch_norm_of_one_value_keeps_its_variance_finite():
    norm = torch.nn.BatchNorm2d(3).npu()
    batch_norm.mark_filler([norm], RANK == 1, True)
    batch_norm.normalize(torch.randn(1, 3, 1, 1).npu(), norm, 2)
    assert norm.running_var.tolist() == pytest.approx([0.9] * 3)
