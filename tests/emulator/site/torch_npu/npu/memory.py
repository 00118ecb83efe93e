"""Memory statistics. They count the bytes of live tensors; nothing is cached, and memory never runs out."""

import torch

from .. import _chip
from .utils import _checked_index


def memory_stats(device=None):
    return torch.accelerator.memory_stats(_checked_index(device))


def memory_allocated(device=None):
    return memory_stats(device)["allocated_bytes.all.current"]


def max_memory_allocated(device=None):
    return memory_stats(device)["allocated_bytes.all.peak"]


def memory_reserved(device=None):
    return memory_stats(device)["reserved_bytes.all.current"]


def max_memory_reserved(device=None):
    return memory_stats(device)["reserved_bytes.all.peak"]


def reset_peak_memory_stats(device=None):
    torch.accelerator.reset_peak_memory_stats(_checked_index(device))


def mem_get_info(device=None):
    return _chip.TOTAL_MEMORY - memory_reserved(device), _chip.TOTAL_MEMORY


def empty_cache():
    pass


# Older names, which DeepSpeed still uses.
memory_cached = memory_reserved
max_memory_cached = max_memory_reserved
reset_max_memory_allocated = reset_peak_memory_stats
reset_max_memory_cached = reset_peak_memory_stats
