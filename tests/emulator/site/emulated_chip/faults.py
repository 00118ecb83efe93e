"""The faults of arithmetic and of collectives. `tests/emulator/__init__.py` lists them."""

import itertools
import os
import random
import time

import torch

from emulated_chip.runtime import library

_SLOW_S = 0.05
_WRONG_OP_ERROR = 0.05
_products_since_drifting = itertools.count(1)
_chance = random.Random(0)
_noise = torch.Generator()
_noise.seed()


def spoil_product(result):
    delay_if_slow()
    if library().emulator_opened_wrong():
        result = result + 1
    if _strikes("EMULATED_NPU_DRIFTING_DEVICE") and _is_due_to_drift():
        drift = os.environ.get("EMULATED_NPU_DRIFT", "0.05")
        result = _with_a_flipped_bit(result) if drift == "bit" else result * (1 + float(drift))
    if os.environ.get("EMULATED_NPU_NOISE") == "1" and not library().emulator_is_deterministic():
        # A product is summed in fp32, and another order of the sum changes about its last bit.
        # A sum of small whole numbers is exact in any order.
        noise = 2**-23 * torch.randn(result.shape, generator=_noise) * (result != result.round())
        result = result * (1 + noise)
    return result


def _is_due_to_drift():
    return next(_products_since_drifting) % int(os.environ.get("EMULATED_NPU_DRIFT_EVERY", 1)) == 0


def _with_a_flipped_bit(result):
    """Flips one of the eight exponent bits of one element."""
    bits = result.float().flatten().clone().view(torch.int32)
    if len(bits):
        bits[_chance.randrange(len(bits))] ^= 1 << _chance.randrange(23, 31)
    return bits.view(torch.float32).view(result.shape)


def spoil_fused(name, result):
    if name == os.environ.get("EMULATED_NPU_NAN_OP"):
        return result * float("nan")
    is_wrong = name in os.environ.get("EMULATED_NPU_WRONG_OP", "").split(",")
    return result * (1 + _WRONG_OP_ERROR) if is_wrong else result


def delay_if_slow():
    if _is_rank("EMULATED_NPU_SLOW_RANK"):
        time.sleep(_SLOW_S)


def spoil_received(values):
    """Changes the first element, by enough to survive rounding in any type."""
    if values.numel() and (_is_rank("EMULATED_NPU_CORRUPT_RANK") or _strikes("EMULATED_NPU_CORRUPT_DEVICE")):
        values[0] = values[0] + values[0].abs() / 2 + 1 if values.is_floating_point() else values[0] ^ 1


def _is_rank(fault):
    return fault in os.environ and os.environ[fault] == os.environ.get("RANK")


def _strikes(fault):
    return library().emulator_strikes(fault.encode())
