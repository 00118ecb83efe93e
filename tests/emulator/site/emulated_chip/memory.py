"""CPU tensors over the device's memory."""

import ctypes
import json
from functools import cache

import torch

# By the values of aclDataType.
DTYPES = {
    0: torch.float32,
    1: torch.float16,
    2: torch.int8,
    3: torch.int32,
    4: torch.uint8,
    6: torch.int16,
    9: torch.int64,
    11: torch.float64,
    12: torch.bool,
    16: torch.complex64,
    27: torch.bfloat16,
}
_FIRST_ADDRESS = 4096
_ADDRESSES = 1 << 48


@cache
def _all_memory(dtype):
    """Every tensor is a view of this one, which is several times quicker to make than a tensor of its own."""
    return torch.frombuffer((ctypes.c_char * _ADDRESSES).from_address(_FIRST_ADDRESS), dtype=dtype)


def tensor_at(address, dtype, sizes, strides=(1,), offset=0):
    if 0 in sizes:
        return torch.empty(sizes, dtype=dtype)
    return _all_memory(dtype).as_strided(sizes, strides, (address - _FIRST_ADDRESS) // dtype.itemsize + offset)


def _described_tensor(description):
    address, dtype, *geometry = description["tensor"]
    return tensor_at(address, DTYPES[dtype], *geometry)


# Reads the runtime's JSON, in which each object describes a tensor.
decode = json.JSONDecoder(object_hook=_described_tensor).decode
