"""Seeds the global generators of `random`, NumPy and torch on the CPU, which the user's code may draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_globals(seed: int) -> None:
    random.seed(seed)
    # Given the same words as `random`, NumPy would draw the same numbers as it.
    np.random.seed([*divmod(seed, 1 << 32), 1])
    torch.default_generator.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators within the block, and restores their states afterwards."""
    python = random.getstate()
    numpy = np.random.get_state()
    of_torch = torch.get_rng_state()
    seed_globals(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(of_torch)
