"""The result of one check, which is one line of `raynpu doctor`."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "warn", "fail"]


@dataclass(frozen=True)
class Check:
    """The result of a check: what it found and, unless the status is `ok`, how to fix it."""

    name: str
    status: Status
    detail: str
    fix: str = ""
