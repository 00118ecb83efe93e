"""Turns Ray's errors into one line of a message."""

import ray

_KILLED_FOR_MEMORY = f"{ray.exceptions.OutOfMemoryError.__name__}: "


def reason_of(error: object) -> str:
    """Returns Ray's own message on one line. It says, for instance, that the memory monitor has killed a worker."""
    cause = getattr(error, "health_check_failure", None) or getattr(error, "cause", None) or error
    kind = _KILLED_FOR_MEMORY if isinstance(cause, ray.exceptions.OutOfMemoryError) else ""
    return kind + " ".join(str(cause).split())[:1500]


def is_kill_for_memory(reason: str) -> bool:
    """Returns whether a text from `reason_of` says that Ray's memory monitor killed the worker."""
    return reason.startswith(_KILLED_FOR_MEMORY) or "node running low on memory" in reason
