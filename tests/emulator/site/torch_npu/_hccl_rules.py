"""What HCCL refuses although gloo would carry it."""

import torch
from torch.distributed import ReduceOp

from . import _faults

REDUCIBLE = {torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}
ALL_REDUCIBLE = REDUCIBLE | {torch.bool, torch.uint8}


def check_tensors(tensors: list[torch.Tensor], contiguous: bool = True) -> None:
    for tensor in tensors:
        if tensor.device.type != "npu":
            raise RuntimeError("Tensors must be NPU and dense")
        if contiguous and not tensor.is_contiguous():
            raise RuntimeError("Tensors must be contiguous")


def check_reduction(tensor: torch.Tensor, op: ReduceOp, supported: set[torch.dtype]) -> None:
    if tensor.dtype not in supported:
        raise RuntimeError(f"HCCL reduction: Unsupported data type {tensor.dtype}")
    refused = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
    if _faults.refuses_average():
        refused.append(ReduceOp.AVG)
    for refused_op in refused:
        if op == refused_op:
            raise RuntimeError(f"Cannot use ReduceOp.{refused_op.name} with HCCL")
