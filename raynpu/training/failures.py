"""Says what a rank's exception means: whether it is a cause or an effect, and whether a restart could help."""

import re
import traceback
from typing import Any

from raynpu.accelerators.npu.error_codes import explain
from raynpu.errors import InputError, RaynpuError

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|EL0004|207001", re.IGNORECASE)
_LOST_PEER = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|Timed out waiting|Socket Timeout|remote process exit"
    r"|gloo/transport|failed to recv|EI0002|EI0006",
    re.IGNORECASE,
)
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


def describe(error: BaseException, has_stepped: bool) -> dict[str, Any]:
    """The fields of a `Failure`."""
    if isinstance(error, RaynpuError):
        # A loading process puts its traceback before the message.
        text = str(error).rpartition(f"{type(error).__name__}: ")[2].strip()
        return {"cause": "input" if isinstance(error, InputError) else "error", "text": text, "repeats": True}
    text = "\n".join([f"{type(error).__name__}: {str(error).strip()[:4000]}", *explain(str(error))])
    detail = "".join(traceback.format_tb(error.__traceback__, limit=-15))
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text):
        advice = "Lower train.micro_batch_size, or set engine.activation_checkpointing=true or engine.name=fsdp."
        return {"cause": "memory", "text": f"Out of memory. {advice}\n{text}", "repeats": not has_stepped}
    if isinstance(error, RuntimeError) and _LOST_PEER.search(text):
        return {"cause": "peer", "text": text, "detail": detail}
    return {
        "cause": "error",
        "text": text,
        "detail": detail,
        "repeats": isinstance(error, _MISTAKES) and not has_stepped,
    }
