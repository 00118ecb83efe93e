"""The devices' default random generators."""

import torch

from .._native import default_generator, seed_all_devices
from .utils import _checked_index, device_count


def _generator(device=None):
    return default_generator(_checked_index(device))


def get_rng_state(device="npu"):
    return _generator(device).get_state()


def get_rng_state_all():
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state(new_state, device="npu"):
    _generator(device).set_state(new_state)


def set_rng_state_all(new_states):
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed):
    _generator().manual_seed(int(seed))


def manual_seed_all(seed):
    """``torch.manual_seed`` calls this, so it must not start the runtime."""
    as_int64 = (int(seed) + 2**63) % 2**64 - 2**63
    seed_all_devices(as_int64)


def seed():
    _generator().seed()


def seed_all():
    manual_seed_all(torch.Generator().seed())


def initial_seed():
    return _generator().initial_seed()
