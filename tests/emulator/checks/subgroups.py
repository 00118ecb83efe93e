"""Checks of the hccl backend where a rank's number in its group is not its own. Run three times at once."""

import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from .two_ranks import on_npu

PAIRS = ([0, 1], [1, 2], [0, 2])
# The rows that each rank sends to each. Rank 1 sends none, and rank 2 receives none.
SENT = [[2, 3, 0], [0, 0, 0], [1, 0, 0]]


def rows_between(source, target, count, dtype):
    # The integers are beyond what a float could carry.
    first = 2**60 if dtype == torch.int64 else 0
    return (first + 64 * source + 16 * target + torch.arange(2 * count).view(count, 2)).to(dtype)


def exchange_unevenly(rank, members, group):
    sent, received = [SENT[rank][peer] for peer in members], [SENT[peer][rank] for peer in members]
    for dtype in (torch.int64, torch.float32, torch.bfloat16, torch.float16):
        source = torch.cat([rows_between(rank, peer, SENT[rank][peer], dtype) for peer in members])
        expected = torch.cat([rows_between(peer, rank, SENT[peer][rank], dtype) for peer in members])
        output = torch.zeros_like(expected).to("npu")
        dist.all_to_all_single(output, source.to("npu"), received, sent, group)
        assert output.cpu().equal(expected)


def check_uneven_all_to_all(rank, pair, group):
    exchange_unevenly(rank, pair, group)


def check_both_send_before_they_receive(rank, pair, group):
    peer = sum(pair) - rank
    messages = [on_npu(rank, 7, dtype=torch.int64), on_npu(rank + 0.5, dtype=torch.bfloat16)]
    sending = [dist.isend(message, peer, group) for message in messages]
    received = [torch.zeros_like(message) for message in messages]
    for buffer in received:
        dist.recv(buffer, peer, group)
    for transfer in sending:
        transfer.wait()
    assert [buffer.tolist() for buffer in received] == [[peer, 7], [peer + 0.5]]


def check_collectives(rank, pair, group):
    for root in pair:
        shared = on_npu(rank, dtype=torch.int64)
        dist.broadcast(shared, root, group)
        assert shared.item() == root

    whole, share = on_npu([9, 9], [9, 9]), on_npu([9, 9])
    dist.all_gather_into_tensor(whole, on_npu([rank, 5]), group)
    assert whole.tolist() == [[member, 5] for member in pair]
    dist.reduce_scatter_tensor(share, on_npu([rank, 1], [10 * rank, 2]), group=group)
    assert share.tolist() == [[[sum(pair), 2]], [[10 * sum(pair), 4]]][pair.index(rank)]


def check_refusals(rank, pair, group):
    four = on_npu(1, 2, 3, 4)
    refused = {
        "not equal in size or data type": (four[:2].clone(), four, None, None),
        "Number of tensor splits": (four.clone(), four, [2, 1, 1], [2, 1, 1]),
        "total dim 0 size": (four.clone(), four, [2, 2], [1, 2]),
        "divide equally": (four[:3].clone(), four[:3], None, None),
        "contiguous": (four[:2].clone(), four[::2], [1, 1], [1, 1]),
    }
    for said, arguments in refused.items():
        with pytest.raises(RuntimeError, match=said):
            dist.all_to_all_single(*arguments, group=group)
    with pytest.raises(RuntimeError, match="does not support recv"):
        dist.recv(four, group=group)
    with pytest.raises(RuntimeError, match="contiguous"):
        dist.isend(four[::2], sum(pair) - rank, group)
    with pytest.raises(RuntimeError, match="Unsupported data type"):
        dist.broadcast(four.to(torch.float8_e5m2), pair[0], group)
    with pytest.raises(RuntimeError, match="Unsupported data type"):
        dist.reduce_scatter_tensor(on_npu(0, dtype=torch.float64), on_npu(1, 2, dtype=torch.float64), group=group)
    with pytest.raises(RuntimeError, match="world_size times"):
        dist.all_gather_into_tensor(four, on_npu(1), group)


def main(rank, store_file):
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", f"file://{store_file}", timedelta(seconds=60), world_size=3, rank=rank)
    exchange_unevenly(rank, range(3), None)
    for pair in PAIRS:
        group = dist.new_group(pair, timedelta(seconds=60))
        for name, check in list(globals().items()):
            if name.startswith("check_") and rank in pair:
                check(rank, pair, group)
    dist.barrier()
    dist.destroy_process_group()
    print("all passed")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
