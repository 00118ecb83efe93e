"""Changes to the process that last only as long as a job, so that a notebook's next job starts clean."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def scoped_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets `variables`. On leaving, every change made meanwhile is undone."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def hidden_module(name: str) -> Iterator[None]:
    """Importing `name` fails meanwhile, unless it is loaded already. Libraries then do without it."""
    if name in sys.modules:
        yield
        return
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]
