"""Helpers for the variable-length attention kernels."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

# Where each document ends, counted over all the tokens. They stay on the host, so reading them waits for no device.
Ends = tuple[int, ...]


def lengths_of(ends: Ends) -> list[int]:
    return [end - start for start, end in pairwise((0, *ends))]


def attend_in_groups(
    attend: Callable[[Tensor, Tensor, Tensor, Ends], Tensor],
    inputs: tuple[Tensor, Tensor, Tensor],
    ends: Ends,
    max_documents: int,
    max_tokens: int,
) -> Tensor:
    """Calls `attend` on as many whole documents at a time as a kernel's limits allow. Each must fit alone."""
    if len(ends) <= max_documents and ends[-1] <= max_tokens:
        return attend(*inputs, ends)
    groups: list[list[int]] = []
    for length in lengths_of(ends):
        if groups and len(groups[-1]) < max_documents and groups[-1][-1] + length <= max_tokens:
            groups[-1].append(groups[-1][-1] + length)
        else:
            groups.append([length])
    queries, keys, values = (whole.split([group[-1] for group in groups]) for whole in inputs)
    return torch.cat(list(map(attend, queries, keys, values, map(tuple, groups))))
