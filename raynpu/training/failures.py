"""Classifies a rank's exception: whether it is a cause or an effect, and whether a restart could help."""

import errno
import re
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress

from raynpu.accelerators.npu.error_codes import codes_in, explain
from raynpu.data.remote.outage import Outage, StoppedInOutage
from raynpu.errors import InputError, RaynpuError
from raynpu.training.messages import Cause, Failed

_OUT_OF_MEMORY = re.compile(r"\bout of memory\b|can't allocate memory", re.IGNORECASE)
_OUT_OF_MEMORY_CODES = {"EL0004", "207001"}
# HCCL's service on the chip, or one of its ports, is still taken.
_BUSY = re.compile(r"busy or unavailable")
_BUSY_CODES = {"EJ0001", "EJ0003", "EI0019", "EI0020"}
_LOST_PEER = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|Timed out waiting|Socket Timeout|remote process exit"
    r"|gloo/transport|failed to recv",
    re.IGNORECASE,
)
_LOST_PEER_CODES = {"EI0002", "EI0006"}
_COLLECTIVE = re.compile(r"gloo/transport|NCCL|HCCL|CUDA error|remote process exit")
# How torch says that it is the host that is out of memory.
_ON_THE_HOST = re.compile(r"can't allocate memory|MallocHost|HostAlloc")
_SHORTAGES = {
    **dict.fromkeys(("rendezvous", "connecting in pairs", "building the model", "restore"), "set-up"),
    **dict.fromkeys(("forward and backward", "loading data", "update"), "step"),
    # These run the step's micro-batches too.
    **dict.fromkeys(("reference model", "checking the devices", "replaying a bad step"), "step"),
    "evaluation": "evaluation",
}
_MISTAKES = (
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    NotImplementedError,
    TypeError,
    ValueError,
)


class DeviceFault(Exception):
    """Raised on proof that a device is faulty: this rank's, or else that of one of the ranks in `suspects`."""

    def __init__(self, text: str, suspects: Sequence[int] = ()) -> None:
        super().__init__(text)
        self.suspects = list(suspects)


class WrongResult(DeviceFault):
    """Raised on proof that a device has computed something wrongly, which puts its earlier results in doubt."""


def is_busy(error: BaseException) -> bool:
    """Returns whether the error says that another process still holds the device or an HCCL port."""
    return _runtime_reports(error, _BUSY, _BUSY_CODES)


def is_cluster_error(error: BaseException) -> bool:
    """Returns whether a collective or the device runtime raised the error, so that the caller is not to blame."""
    return isinstance(error, RuntimeError) and bool(_COLLECTIVE.search(str(error)) or codes_in(str(error)))


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or _runtime_reports(error, _OUT_OF_MEMORY, _OUT_OF_MEMORY_CODES)


def _runtime_reports(error: BaseException, words: re.Pattern[str], codes: set[str]) -> bool:
    """Returns whether torch or the device runtime raised the error, with those words or one of those codes."""
    # Errors of other types quote the user's paths and values, which may hold any word or number.
    if not isinstance(error, RuntimeError):
        return False
    return bool(words.search(str(error)) or codes.intersection(codes_in(str(error))))


def text_of(error: BaseException) -> str:
    """Formats an error, and adds an explanation of each Ascend error code in it."""
    explanations = explain(str(error)) if isinstance(error, RuntimeError) else []
    return "\n".join([f"{type(error).__name__}: {str(error).strip()[:4000]}", *explanations])


def describe(error: BaseException, step: int, has_stepped: bool) -> Failed:
    """Returns the message that reports the error. `has_stepped` says whether this attempt has finished a step."""
    if isinstance(error, DeviceFault):
        cause: Cause = "device" if len(error.suspects) <= 1 else "error"
        is_wrong = isinstance(error, WrongResult)
        return Failed(cause=cause, text=str(error), step=step, suspects=error.suspects, is_wrong_result=is_wrong)
    if isinstance(error, RaynpuError):
        # A DataLoader worker puts its traceback before the message.
        text = str(error).strip()
        if text.startswith("Caught "):
            text = text.rpartition(f"{type(error).__name__}: ")[2]
        if isinstance(error, Outage):
            # A drain or a resize asks for a stop too, and the next attempt then goes on waiting.
            return Failed(cause="outage", text=text, step=step, repeats=not isinstance(error, StoppedInOutage))
        return Failed(cause="input" if isinstance(error, InputError) else "error", text=text, step=step, repeats=True)
    text = text_of(error)
    detail = "".join(traceback.format_tb(error.__traceback__, limit=-15))
    if is_out_of_memory(error):
        return Failed(cause="memory", text=f"Out of memory. {text}", step=step, repeats=not has_stepped)
    if is_busy(error) and not has_stepped:
        return Failed(cause="busy", text=text, step=step, detail=detail)
    if _runtime_reports(error, _LOST_PEER, _LOST_PEER_CODES):
        return Failed(cause="peer", text=text, step=step, detail=detail)
    repeats = isinstance(error, _MISTAKES) and not has_stepped
    return Failed(cause="error", text=text, step=step, detail=detail, repeats=repeats)


def with_shortage(failed: Failed, error: BaseException, phase: str, device: str) -> Failed:
    """Adds what the driver needs to recover, if the error says that this kind of device is out of memory."""
    is_on_the_host = not isinstance(error, RuntimeError) or _ON_THE_HOST.search(str(error))
    if failed.cause != "memory" or (device != "cpu" and is_on_the_host):
        return failed
    facts: dict[str, object] = {"short_of_memory_in": _SHORTAGES.get(phase, "other")}
    if device != "cpu":
        # A runtime that has failed may not answer.
        with suppress(RuntimeError):
            module = getattr(sys.modules["torch"], device)
            free, total = module.mem_get_info()
            facts |= {"device_mb": total / 2**20, "room_mb": (free + module.memory_reserved()) / 2**20}
    return failed.model_copy(update=facts)
