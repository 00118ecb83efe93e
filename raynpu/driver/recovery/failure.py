"""Describes why an attempt failed."""

import re
import signal
from dataclasses import dataclass

from raynpu.accelerators.npu.error_codes import codes_in
from raynpu.distributed.rank_info import Place, RankInfo
from raynpu.errors import InputError, RaynpuError, RunFailed
from raynpu.training.messages import Cause, Exited, Shortage

_NUMBER = re.compile(r"0x[0-9a-f]+|\d+")


@dataclass(frozen=True)
class Failure:
    """The cause of a failed attempt, with the rank and step at which it happened and the devices that it points to."""

    cause: Cause
    text: str
    rank: RankInfo | None = None
    step: int = 0
    detail: str = ""
    # Whether it is certain to recur after a restart.
    repeats: bool = False
    # Where the fault may lie. With the cause "device", it lies in each of these.
    suspects: frozenset[Place] = frozenset()
    # Whether it was caused by a signal from another process: SIGKILL or SIGSTOP.
    from_outside: bool = False
    cann_log: str | None = None
    # True for the watchdog's failures, including a device that hung while it was opened, whose cause is "device".
    is_hang: bool = False
    # As in `Failed`.
    short_of_memory_in: Shortage | None = None
    device_mb: float | None = None
    room_mb: float | None = None
    # Whether one of the suspects has computed something wrongly, which puts its earlier results in doubt.
    is_wrong_result: bool = False

    @property
    def signature(self) -> str:
        """A text that is equal for two occurrences of the same error."""
        if self.cause == "hang":
            return self.cause
        # Numbers are left out, since torch_npu adds a time and a process id.
        return " ".join([self.cause, _NUMBER.sub("#", self.text), *codes_in(self.text)])

    @property
    def headline(self) -> str:
        return str(self).partition("\n")[0]

    def __str__(self) -> str:
        if self.rank is None or self.cause == "input" or (self.repeats and not self.detail):
            return f"{self.text}\n{self.detail}".strip()
        when = f"at step {self.step}" if self.step else "while starting"
        what = "is stuck" if self.is_hang else "failed"
        log = f"CANN's log of this rank is {self.cann_log} on that node." if self.cann_log else ""
        return "\n".join(filter(None, [f"Worker {self.rank} {what} {when}: {self.text}", self.detail.rstrip(), log]))

    def as_error(self) -> RaynpuError:
        """Returns the exception that ends the job with this failure."""
        if self.cause == "input" and self.step <= 1:
            return InputError(str(self))
        return RunFailed(str(self))


def failure_of_exit(exited: Exited, info: RankInfo, step: int) -> Failure:
    """Describes a rank whose process ended without an order to, and without reporting an error."""
    reason = f"\nRay says: {exited.reason}" if exited.reason else ""
    if exited.killed_for_memory:
        text = f"Ray's memory monitor killed it, since its node ran short of host memory.{reason}"
        return Failure("memory", text, info, step, from_outside=True)
    code = exited.code
    from_outside = not exited.crash and exited.code in (None, -signal.SIGKILL)
    if exited.crash:
        text = f"its process crashed: {exited.crash}."
    elif code is None:
        text = f"its process has ended.{reason}"
    elif code >= 0:
        text = f"its process ended with status {code}."
    else:
        hint = " The kernel does that when the node runs out of memory." if from_outside else ""
        text = f"its process was killed by {signal.Signals(-code).name}.{hint}"
    suspects = frozenset([info.place])
    return Failure("killed", text, info, step, exited.stack, suspects=suspects, from_outside=from_outside)
