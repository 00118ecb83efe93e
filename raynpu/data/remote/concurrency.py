"""Runs remote reads in threads, since each spends its time waiting for the store."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

READS_AT_ONCE = 32


def map_concurrently(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Works as `map` does, in threads and in bounded memory. Each call has its own pool, so it is safe after a fork."""
    remaining = iter(items)
    with ThreadPoolExecutor(READS_AT_ONCE, thread_name_prefix="raynpu-reader") as threads:
        while group := list(islice(remaining, 4 * READS_AT_ONCE)):
            yield from threads.map(function, group)


def is_remote(samples: object) -> bool:
    """Returns whether these samples, or any of their `parts`, are read over the network."""
    return bool(getattr(samples, "is_remote", False)) or any(map(is_remote, getattr(samples, "parts", ())))
