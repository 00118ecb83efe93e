"""Checks of the hccl backend. Run twice at once, as ``python -m ... RANK STORE_FILE``."""

import os
import sys
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist


def on_npu(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device="npu")


def all_reduced(tensor, op=dist.ReduceOp.SUM, group=None):
    dist.all_reduce(tensor, op, group)
    return tensor.tolist()


def check_reductions(rank):
    assert all_reduced(on_npu(rank + 1)) == [3]
    assert all_reduced(on_npu(rank + 1), dist.ReduceOp.AVG) == [1.5]
    assert all_reduced(on_npu(rank, dtype=torch.bool), dist.ReduceOp.MAX) == [True]

    total = on_npu(rank + 1)
    dist.reduce(total, dst=1)
    assert total.item() == [1, 3][rank]

    share = on_npu(0)
    dist.reduce_scatter_single(share, on_npu(1, 10))
    assert share.item() == [2, 20][rank]
    dist.reduce_scatter(share, [on_npu(2), on_npu(20)])
    assert share.item() == [4, 40][rank]


def check_exchanges(rank):
    shared = on_npu(rank + 5)
    dist.broadcast(shared, src=1)
    assert shared.item() == 6

    pieces, whole = [on_npu(9), on_npu(9)], on_npu(9, 9)
    dist.all_gather(pieces, on_npu(rank))
    dist.all_gather_single(whole, on_npu(rank))
    assert torch.cat(pieces).tolist() == whole.tolist() == [0, 1]

    dist.all_to_all_single(whole, on_npu(1, 2) + 10 * rank)
    assert whole.tolist() == [[1, 11], [2, 12]][rank]


def check_point_to_point(rank):
    peer, received = 1 - rank, on_npu(9)
    swap = [dist.P2POp(dist.isend, on_npu(rank), peer), dist.P2POp(dist.irecv, received, peer)]
    for transfer in dist.batch_isend_irecv(swap):
        transfer.wait()
    assert received.item() == peer

    if rank == 0:
        dist.send(on_npu(7), peer)
    else:
        dist.recv(received, peer)
        assert received.item() == 7


def check_refusals(rank):
    with pytest.raises(RuntimeError, match="Unsupported data type"):
        all_reduced(on_npu(1, dtype=torch.float64))
    with pytest.raises(RuntimeError, match="device type cpu"):
        all_reduced(torch.ones(1))
    with pytest.raises(RuntimeError, match="contiguous"):
        all_reduced(on_npu(1, 2, 3, 4)[::2])
    with pytest.raises(RuntimeError, match="BAND"):
        all_reduced(on_npu(1, dtype=torch.int32), dist.ReduceOp.BAND)
    with mock.patch.dict(os.environ, EMULATED_NPU_NO_AVG="1"), pytest.raises(RuntimeError, match="AVG"):
        all_reduced(on_npu(1), dist.ReduceOp.AVG)
    assert all_reduced(torch.ones(1, dtype=torch.float64), group=dist.new_group(backend="gloo")) == [2]


def check_faults(rank):
    with mock.patch.dict(os.environ, EMULATED_NPU_CORRUPT_RANK="1"):
        wrong_elements = [value != 2 for value in all_reduced(on_npu(1, 1))]
    assert sum(wrong_elements) == [0, 1][rank]

    with mock.patch.dict(os.environ, EMULATED_NPU_SLOW_RANK=str(rank)):
        start = time.monotonic()
        all_reduced(on_npu([1]) @ on_npu([1]))
        assert time.monotonic() - start >= 0.1


def check_timeout(rank):
    dist.barrier()
    impatient = dist.new_group(timeout=timedelta(seconds=2))
    if rank == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            all_reduced(on_npu(1), group=impatient)
    dist.barrier()


def main(rank, store_file):
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", f"file://{store_file}", timedelta(seconds=60), world_size=2, rank=rank)
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check(rank)
    dist.destroy_process_group()
    print("all passed")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
