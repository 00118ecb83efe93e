"""Notices ranks that take different branches of the model.

ZeRO and FSDP lay the gradients that a rank has end to end, so they would add up those of different parameters.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from raynpu.errors import RunFailed

# Sums of these over 4,096 ranks are exact in fp32.
_SIGNATURES = 4093


class BranchWatch:
    def __init__(self, model: nn.Module, order_matters: bool) -> None:
        """From ZeRO-2 on, gradients are laid out in the order in which they arrive."""
        self._order_matters = order_matters
        self._called: dict[int, None] = {}
        self._signature = 0
        for index, module in enumerate(model.modules()):
            if next(module.parameters(recurse=False), None) is not None:
                module.register_forward_pre_hook(partial(self._note_call, index))

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around one forward pass."""
        self._called = {}
        yield
        called = list(self._called) if self._order_matters else sorted(self._called)
        self._signature = zlib.crc32(str(called).encode(), self._signature)

    def take_signature(self) -> int:
        """Of the passes since the last call."""
        signature = self._signature % _SIGNATURES
        self._signature = 0
        return signature

    def _note_call(self, index: int, module: nn.Module, arguments: Any) -> None:
        if any(parameter.requires_grad for parameter in module.parameters(recurse=False)):
            self._called[index] = None


def check_signatures(own: int, total: float, ranks: int, step: int, engine: str) -> None:
    if abs(total - own * ranks) > total * 2**-23:
        raise RunFailed(
            f"At step {step} the workers took different branches of the model, and {engine} would add up the gradients "
            "of different parameters. Set engine.name=ddp, or call every module that trains in every pass."
        )
