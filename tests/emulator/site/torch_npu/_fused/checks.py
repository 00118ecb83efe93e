"""Checks shared by the fused operators."""

import torch

from .. import _chip


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def require_one_float_dtype(op_name, *tensors):
    dtypes = {tensor.dtype for tensor in tensors if tensor is not None}
    require(len(dtypes) == 1, f"{op_name}: the inputs must have one dtype, but have {dtypes}")
    (dtype,) = dtypes
    supported = dtype in (torch.float16, torch.float32) or (dtype == torch.bfloat16 and not _chip.IS_FIRST_GENERATION)
    require(supported, f"{op_name}: {dtype} is not supported on {_chip.NAME}")


def require_second_generation(op_name):
    require(not _chip.IS_FIRST_GENERATION, f"{op_name} is not supported on {_chip.NAME}")
