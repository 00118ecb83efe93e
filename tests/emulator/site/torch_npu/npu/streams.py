"""Streams and events. All the streams of a device are the same one, and it is always idle."""

import contextlib
import threading

import torch

from .. import _faults
from . import utils

_thread = threading.local()


class Stream(torch.Stream):
    # Whether a real device would run its work beside the default stream's.
    is_side = True

    def __new__(cls, device=None, priority=0, **kwargs):
        return super().__new__(cls, torch.device("npu", utils._checked_index(device)))


class Event:
    """Makes plain ``torch.Event`` objects, because ``elapsed_time`` refuses subclasses."""

    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        _faults.fail_if_broken()
        _faults.await_queued_work()
        return torch.Event("npu", enable_timing=enable_timing, blocking=blocking, interprocess=interprocess)


def is_on_side_stream():
    """The emulator's own, for those who count."""
    return getattr(_thread, "is_on_side", False)


def current_stream(device=None):
    found = Stream(device)
    found.is_side = is_on_side_stream()
    return found


def default_stream(device=None):
    found = Stream(device)
    found.is_side = False
    return found


def set_stream(stream):
    if stream is not None:
        utils.set_device(stream.device)


@contextlib.contextmanager
def stream(stream):
    earlier = is_on_side_stream()
    _thread.is_on_side = getattr(stream, "is_side", earlier)
    try:
        with contextlib.nullcontext() if stream is None else utils.device(stream.device):
            yield
    finally:
        _thread.is_on_side = earlier


def is_current_stream_capturing():
    return False
