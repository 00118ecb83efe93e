"""The emulated CANN's library, as this process has loaded it."""

import ctypes
from functools import cache


@cache
def library():
    loaded = ctypes.PyDLL("libascendcl.so")
    for question in (loaded.emulator_strikes, loaded.emulator_opened_wrong, loaded.emulator_is_deterministic):
        question.restype = ctypes.c_bool
    loaded.emulator_take_recording.restype = ctypes.c_char_p
    return loaded


def set_sizes(out, sizes):
    """Tells torch_npu the sizes of a result that depend on the data."""
    array = (ctypes.c_int64 * len(sizes))(*sizes)
    library().emulator_set_sizes(ctypes.c_void_p(out.data_ptr()), array, len(sizes))
