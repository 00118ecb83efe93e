"""The sample order, as a pure function. Checkpoints rely on it: its values must never change."""

import hashlib
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

import numpy as np

_MASK = (1 << 64) - 1
_ROUNDS = 6
_Halves = tuple[np.ndarray, np.ndarray]
_Integers = TypeVar("_Integers", int, np.ndarray)


def derive_seed(*parts: int | str) -> int:
    """Returns a 63-bit seed that depends on every part."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def sample_at(position: int, samples: int, seed: int) -> int:
    """Returns the sample index at a position of the endless stream in which each epoch is a new permutation."""
    epoch, index = divmod(position, samples)
    half_bits = _half_bits(samples)
    half_mask = (1 << half_bits) - 1
    # A Feistel network permutes a power of four. Applying it until the result is in range permutes the range.
    while True:
        left = index >> half_bits
        right = index & half_mask
        for key in _round_keys(seed, epoch):
            left, right = right, left ^ (_mix(right ^ key) & half_mask)
        index = left << half_bits | right
        if index < samples:
            return index


def samples_at(places: np.ndarray, samples: int, seed: int, epoch: int) -> np.ndarray:
    """Returns the sample indices at many positions within one epoch, as `sample_at` does for one."""

    def rounds(left: np.ndarray, right: np.ndarray, half_mask: int) -> _Halves:
        for key in _round_keys(seed, epoch):
            left, right = right, left ^ (_mix(right ^ key) & half_mask)
        return left, right

    return _walk(places, samples, rounds)


def places_of(indices: np.ndarray, samples: int, seed: int, epoch: int) -> np.ndarray:
    """Returns the positions of samples within an epoch. This is the inverse of `samples_at`."""

    def rounds(left: np.ndarray, right: np.ndarray, half_mask: int) -> _Halves:
        for key in reversed(_round_keys(seed, epoch)):
            left, right = right ^ (_mix(left ^ key) & half_mask), left
        return left, right

    return _walk(indices, samples, rounds)


def _walk(values: np.ndarray, samples: int, rounds: Callable[[np.ndarray, np.ndarray, int], _Halves]) -> np.ndarray:
    """Applies the Feistel `rounds` to each value until it is below `samples`, which is known as cycle walking."""
    half_bits = _half_bits(samples)
    half_mask = (1 << half_bits) - 1
    result = values.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = rounds(result[pending] >> half_bits, result[pending] & half_mask, half_mask)
        result[pending] = left << half_bits | right
        pending = pending[result[pending] >= samples]
    return result.astype(np.int64)


def _half_bits(samples: int) -> int:
    return max(((samples - 1).bit_length() + 1) // 2, 2)


@lru_cache(maxsize=64)
def _round_keys(seed: int, epoch: int) -> tuple[int, ...]:
    return tuple(derive_seed("order", seed, epoch, index) for index in range(_ROUNDS))


def _mix(value: _Integers) -> _Integers:
    value = (value * 0x9E3779B97F4A7C15) & _MASK
    value = ((value ^ value >> 32) * 0xD6E8FEB86659FD93) & _MASK
    return value ^ value >> 32
