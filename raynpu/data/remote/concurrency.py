"""Overlaps reads, each of which spends its time waiting for the store."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

READS_AT_ONCE = 32


def map_concurrently(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """As `map`, with a bounded number of results in memory. Its threads are its own, so it works after a fork."""
    remaining = iter(items)
    with ThreadPoolExecutor(READS_AT_ONCE, thread_name_prefix="raynpu-reader") as threads:
        while group := list(islice(remaining, 4 * READS_AT_ONCE)):
            yield from threads.map(function, group)


def is_remote(samples: object) -> bool:
    """Whether these samples, or those of any of their `parts`, are read over the network."""
    return bool(getattr(samples, "is_remote", False)) or any(map(is_remote, getattr(samples, "parts", ())))
