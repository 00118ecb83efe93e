"""Environment variables that last only as long as a job, so that a notebook's next job starts clean."""

import os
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
