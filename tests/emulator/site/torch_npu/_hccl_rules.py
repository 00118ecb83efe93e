"""What HCCL refuses although gloo would carry it."""

import torch
from torch.distributed import ReduceOp

from . import _faults

REDUCIBLE = {torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}
ALL_REDUCIBLE = REDUCIBLE | {torch.bool, torch.uint8}
CARRIED = ALL_REDUCIBLE | {torch.float64, torch.uint16, torch.uint32, torch.uint64}


def check_tensors(tensors: list[torch.Tensor], contiguous: bool = True) -> None:
    for tensor in tensors:
        if tensor.device.type != "npu":
            raise RuntimeError("Tensors must be NPU and dense")
        if contiguous and not tensor.is_contiguous():
            raise RuntimeError("Tensors must be contiguous")
        if tensor.dtype not in CARRIED:
            raise RuntimeError("Unsupported data type for HCCL process group")


def check_splits(splits: list[int], tensor: torch.Tensor, ranks: int) -> None:
    if not splits and len(tensor) % ranks:
        raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
    if splits and len(splits) != ranks:
        raise RuntimeError("Number of tensor splits not equal to group size")
    if splits and sum(splits) != len(tensor):
        raise RuntimeError("Split sizes doesn't match total dim 0 size")


def check_reduction(tensor: torch.Tensor, op: ReduceOp, supported: set[torch.dtype]) -> None:
    if tensor.dtype not in supported:
        raise RuntimeError(f"HCCL reduction: Unsupported data type {tensor.dtype}")
    refused = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
    if _faults.refuses_average():
        refused.append(ReduceOp.AVG)
    for refused_op in refused:
        if op == refused_op:
            raise RuntimeError(f"Cannot use ReduceOp.{refused_op.name} with HCCL")
