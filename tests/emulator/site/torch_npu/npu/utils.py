"""Starting the runtime, counting devices and choosing one."""

import os

import torch

from torch_npu import _faults

from .._native import await_work, peek_device_count

_initialized = False
# The process in which the runtime was first asked for its devices.
_started_in = None


def is_available():
    """As in the real package, this freezes the device count. Importing a transformers model calls it."""
    global _started_in
    _started_in = _started_in or os.getpid()
    return torch._C._accelerator_hooks_device_count() > 0


def device_count():
    return _faults.visible_of(peek_device_count())


def is_initialized():
    return _initialized


def init():
    _lazy_init()


def _lazy_init():
    global _initialized
    if _is_in_bad_fork():
        raise RuntimeError("Cannot re-initialize NPU in forked subprocess")
    if not is_available():
        raise RuntimeError("No NPU is visible: check ASCEND_RT_VISIBLE_DEVICES")
    _initialized = True


def _lazy_call(cb):
    cb()


def _is_in_bad_fork():
    return _started_in not in (None, os.getpid())


def current_device():
    _lazy_init()
    return torch._C._accelerator_hooks_get_current_device()


def set_device(device):
    index = _get_device_index(device)
    if index >= 0:
        _faults.on_open(index)
        torch._C._accelerator_hooks_set_current_device(index)


def synchronize(device=None):
    _lazy_init()
    _checked_index(device)
    await_work()


class device:
    """Makes a device current for the length of a ``with`` block; a negative index changes nothing."""

    def __init__(self, device):
        self.idx = _get_device_index(device)

    def __enter__(self):
        self.prev_idx = current_device()
        set_device(self.idx)

    def __exit__(self, *args):
        set_device(self.prev_idx)


def _get_device_index(device):
    if isinstance(device, int):
        return device
    device = torch.device("npu" if device is None else device)
    if device.type != "npu":
        raise ValueError(f"Expected a npu device, but got: {device}")
    return current_device() if device.index is None else device.index


def _checked_index(device):
    index = _get_device_index(device)
    if not 0 <= index < device_count():
        raise AssertionError("Invalid device id")
    return index
