"""What a device says about itself."""

from typing import NamedTuple

import torch

from .. import _chip
from .utils import _checked_index, _lazy_init


class _DeviceProperties(NamedTuple):
    name: str
    total_memory: int


def get_device_name(device_name=None):
    _checked_index(device_name)
    return _chip.NAME


def get_device_properties(device_name=None):
    _lazy_init()
    return _DeviceProperties(get_device_name(device_name), _chip.TOTAL_MEMORY)


def is_bf16_supported(including_emulation=False):
    _lazy_init()
    return not _chip.IS_FIRST_GENERATION


def get_amp_supported_dtype():
    if is_bf16_supported():
        return [torch.float16, torch.bfloat16, torch.float32]
    return [torch.float16, torch.float32]
