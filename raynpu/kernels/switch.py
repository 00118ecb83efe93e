"""Lets a running model use the plain form of a fused operator for a while, to tell whether that is at fault."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from raynpu.kernels import plain
from raynpu.kernels.checking import Operator

# Not a context variable, since autograd recomputes activations in a thread of its own.
_switched_off: set[str] = set()


def switchable(name: str, fused: Operator) -> Callable[..., Any]:
    """Returns an operator that calls `fused`, or within `plain_forms` its reference."""
    reference = getattr(plain, name)

    @wraps(fused)
    def operator(*arguments: Any, **keywords: Any) -> Any:
        return (reference if name in _switched_off else fused)(*arguments, **keywords)

    return operator


@contextmanager
def plain_forms(names: Collection[str]) -> Iterator[None]:
    _switched_off.update(names)
    try:
        yield
    finally:
        _switched_off.clear()
