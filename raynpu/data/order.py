"""The sample order, as a pure function. Checkpoints rely on it: its values must never change."""

import hashlib
from functools import lru_cache

_MASK = (1 << 64) - 1
_ROUNDS = 6


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def sample_at(position: int, samples: int, seed: int) -> int:
    """The sample at a position of the endless stream in which each epoch is a new permutation."""
    epoch, index = divmod(position, samples)
    half_bits = max(((samples - 1).bit_length() + 1) // 2, 2)
    half_mask = (1 << half_bits) - 1
    # A Feistel network permutes a power of four. Applying it until the result is in range permutes the range.
    while True:
        left, right = index >> half_bits, index & half_mask
        for key in _round_keys(seed, epoch):
            left, right = right, left ^ (_mix(right ^ key) & half_mask)
        index = left << half_bits | right
        if index < samples:
            return index


@lru_cache(maxsize=64)
def _round_keys(seed: int, epoch: int) -> tuple[int, ...]:
    return tuple(derive_seed("order", seed, epoch, index) for index in range(_ROUNDS))


def _mix(value: int) -> int:
    value = (value * 0x9E3779B97F4A7C15) & _MASK
    value = ((value ^ value >> 32) * 0xD6E8FEB86659FD93) & _MASK
    return value ^ value >> 32
