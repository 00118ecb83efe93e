"""Detects ranks that take different branches of the model.

ZeRO and FSDP concatenate the gradients that a rank has, so they would add up gradients of different parameters.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch import nn

from raynpu.errors import RunFailed

# Signatures are taken modulo this, so that their sum over 4,096 ranks is exact in fp32.
_SIGNATURES = 4093


class BranchWatch:
    """Hashes which trainable modules the forward passes call, so that the ranks can compare."""

    def __init__(self, model: nn.Module, order_matters: bool) -> None:
        """`order_matters` is for ZeRO-2 and ZeRO-3, which lay gradients out in the order in which they arrive."""
        self._order_matters = order_matters
        self._called: dict[int, None] = {}
        self._signature = 0
        for index, module in enumerate(model.modules()):
            if next(module.parameters(recurse=False), None) is not None:
                module.register_forward_pre_hook(partial(self._note_call, index))

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Records the modules that one forward pass calls."""
        self._called = {}
        yield
        called = list(self._called) if self._order_matters else sorted(self._called)
        self._signature = zlib.crc32(str(called).encode(), self._signature)

    def take_signature(self) -> int:
        """Returns the hash of the forward passes since the last call, and resets it."""
        signature = self._signature % _SIGNATURES
        self._signature = 0
        return signature

    def _note_call(self, index: int, module: nn.Module, arguments: object) -> None:
        if any(parameter.requires_grad for parameter in module.parameters(recurse=False)):
            self._called[index] = None


def check_signatures(own: int, total: float, ranks: int, step: int, engine: str) -> None:
    """Raises RunFailed unless `total`, the all-reduced sum of the signatures, fits this rank's `own`."""
    if abs(total - own * ranks) > total * 2**-23:
        raise RunFailed(
            f"At step {step} the workers took different branches of the model, and {engine} would add up the gradients "
            "of different parameters. Set engine.name=ddp, or call every module that trains in every pass."
        )
