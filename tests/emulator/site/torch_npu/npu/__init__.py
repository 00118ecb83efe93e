"""``torch.npu``. Only the commonly used part of the real module is here."""

# ruff: noqa: F401
import torch

from .._native import default_generator
from .memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_cached,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_cached,
    memory_reserved,
    memory_stats,
    reset_max_memory_allocated,
    reset_max_memory_cached,
    reset_peak_memory_stats,
)
from .npu_config import is_jit_compile_false, set_compile_mode
from .properties import get_amp_supported_dtype, get_device_name, get_device_properties, is_bf16_supported
from .random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from .streams import Event, Stream, current_stream, default_stream, is_current_stream_capturing, set_stream, stream
from .utils import (
    _is_in_bad_fork,
    _lazy_call,
    _lazy_init,
    current_device,
    device,
    device_count,
    init,
    is_available,
    is_initialized,
    set_device,
    synchronize,
)

_TENSOR_TYPES = {f"{kind}Tensor" for kind in ("BFloat16", "Bool", "Byte", "Double", "Float", "Half", "Int", "Long")}


def __getattr__(name):
    if name == "_initialized":
        # Activation checkpointing replays the device's random numbers only if this is true.
        return is_initialized()
    if name == "default_generators":
        return tuple(default_generator(index) for index in range(device_count()))
    if name in _TENSOR_TYPES:
        return lambda *data: getattr(torch, name)(*data).to("npu")
    raise AttributeError(f"module 'torch_npu.npu' has no attribute '{name}'")
