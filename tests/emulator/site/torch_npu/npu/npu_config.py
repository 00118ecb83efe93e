"""Whether operators are compiled on first use. Here it only changes which shapes the fused operators accept."""

from .. import _chip
from .utils import _lazy_init

# The real default comes from CANN and depends on the chip.
_jit_compile = _chip.IS_FIRST_GENERATION


def set_compile_mode(jit_compile=False):
    global _jit_compile
    _jit_compile = bool(jit_compile)


def is_jit_compile_false():
    _lazy_init()
    return not _jit_compile
