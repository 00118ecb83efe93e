"""Says what a rank's exception means: whether it is a cause or an effect, and whether a restart could help."""

import re
import traceback
from collections.abc import Sequence

from raynpu.accelerators.npu.error_codes import codes_in, explain
from raynpu.data.remote.outage import Outage, StoppedInOutage
from raynpu.errors import InputError, RaynpuError
from raynpu.training.messages import Cause, Failed

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|EL0004|207001", re.IGNORECASE)
# HCCL's service on the chip, or one of its ports, is still taken.
_BUSY = re.compile(r"EJ0001|EJ0003|EI0019|EI0020|busy or unavailable")
_LOST_PEER = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|Timed out waiting|Socket Timeout|remote process exit"
    r"|gloo/transport|failed to recv|EI0002|EI0006",
    re.IGNORECASE,
)
_COLLECTIVE = re.compile(r"gloo/transport|NCCL|HCCL|CUDA error|remote process exit")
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
    """Proof that this rank's device does not work, or else that of one of the ranks in `suspects`."""

    def __init__(self, text: str, suspects: Sequence[int] = ()) -> None:
        super().__init__(text)
        self.suspects = list(suspects)


def is_busy(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_BUSY.search(str(error)))


def is_fault_of_the_cluster(error: BaseException) -> bool:
    """Whether a collective or the device's runtime raised it, so that the code which called them is not to blame."""
    return isinstance(error, RuntimeError) and bool(_COLLECTIVE.search(str(error)) or codes_in(str(error)))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(f"{type(error).__name__}: {error}"))


def text_of(error: BaseException) -> str:
    return "\n".join([f"{type(error).__name__}: {str(error).strip()[:4000]}", *explain(str(error))])


def describe(error: BaseException, step: int, has_stepped: bool) -> Failed:
    if isinstance(error, DeviceFault):
        cause: Cause = "device" if len(error.suspects) <= 1 else "error"
        return Failed(cause=cause, text=str(error), suspects=error.suspects)
    if isinstance(error, RaynpuError):
        # A loading process puts its traceback before the message.
        text = str(error).strip()
        if text.startswith("Caught "):
            text = text.rpartition(f"{type(error).__name__}: ")[2]
        if isinstance(error, Outage):
            # A drain or a resize asks for a stop too, and the next attempt then goes on waiting.
            return Failed(cause="outage", text=text, step=step, repeats=not isinstance(error, StoppedInOutage))
        return Failed(cause="input" if isinstance(error, InputError) else "error", text=text, step=step, repeats=True)
    text, detail = text_of(error), "".join(traceback.format_tb(error.__traceback__, limit=-15))
    if is_out_of_memory(error):
        advice = "Lower train.micro_batch_size, or set engine.activation_checkpointing=true or engine.name=fsdp."
        return Failed(cause="memory", text=f"Out of memory. {advice}\n{text}", step=step, repeats=not has_stepped)
    if is_busy(error) and not has_stepped:
        return Failed(cause="busy", text=text, step=step, detail=detail)
    if isinstance(error, RuntimeError) and _LOST_PEER.search(text):
        return Failed(cause="peer", text=text, step=step, detail=detail)
    repeats = isinstance(error, _MISTAKES) and not has_stepped
    return Failed(cause="error", text=text, step=step, detail=detail, repeats=repeats)
