"""Streams and events. All the streams of a device are the same one, and it is always idle."""

import contextlib

import torch

from .. import _faults
from . import utils


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **kwargs):
        return super().__new__(cls, torch.device("npu", utils._checked_index(device)))


class Event:
    """Makes plain ``torch.Event`` objects, because ``elapsed_time`` refuses subclasses."""

    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        _faults.fail_if_broken()
        _faults.await_queued_work()
        return torch.Event("npu", enable_timing=enable_timing, blocking=blocking, interprocess=interprocess)


def current_stream(device=None):
    return Stream(device)


def default_stream(device=None):
    return Stream(device)


def set_stream(stream):
    if stream is not None:
        utils.set_device(stream.device)


def stream(stream):
    return contextlib.nullcontext() if stream is None else utils.device(stream.device)


def is_current_stream_capturing():
    return False
