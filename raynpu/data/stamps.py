"""Notices a data file that changes while it is in use."""

import os
from collections.abc import Iterable

from raynpu import rules


class Stamps:
    """The sizes and modification times of some files, as they were when this object was made."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.then = {path: _stamp(path) for path in paths}

    def check(self, missing_ok: bool = False) -> None:
        """Raises InputError if a file has changed. `missing_ok` is for open files, which an outage may hide."""
        now = {path: _stamp(path) or (then if missing_ok else None) for path, then in self.then.items()}
        rules.check_data(self.then, now)


def _stamp(path: str) -> rules.Stamp | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
