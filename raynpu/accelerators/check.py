"""One line of `raynpu doctor`."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "warn", "fail"]


@dataclass(frozen=True)
class Check:
    """What was found and, unless all is well, the one thing to do about it."""

    name: str
    status: Status
    detail: str
    fix: str = ""
