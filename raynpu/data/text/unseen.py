"""Finds the samples of a corpus that a mixture has not reached, so that a phase with new weights starts with them."""

import math
import threading

import numpy as np

from raynpu.data.order import derive_seed, places_of, samples_at
from raynpu.data.text.mixture import Mixture

# The number of samples that are filtered at once.
BLOCK = 1 << 18
# A corpus that one epoch of the mixture repeats more often than this just starts a new shuffle.
_MOST_REPEATS = 16
_DEVIATIONS = 6


def unseen_share(mixture: Mixture, corpus: int, reached: int) -> float:
    """Returns the expected share of a corpus's samples that the first `reached` positions of an epoch do not use."""
    repeats, rest = divmod(mixture.edges[corpus + 1] - mixture.edges[corpus], len(mixture.parts[corpus]))
    done = min(reached / len(mixture), 1)
    return float((1 - done) ** repeats * (1 - done * rest / len(mixture.parts[corpus])))


class UnseenSamples:
    """The shuffled indices of a corpus's samples that the mixture's current epoch has not reached at `position`.

    A large corpus is handled in blocks. Each block gives the same number of samples, a little under its expected
    number, so a lookup costs one block's work however far the run has come.
    """

    def __init__(self, mixture: Mixture, corpus: int, position: int, seed: int) -> None:
        self._mixture = mixture
        self._corpus = corpus
        self._seed = seed
        self._epoch, self._reached = divmod(position, len(mixture))
        self._samples = len(mixture.parts[corpus])
        self._slots = mixture.edges[corpus + 1] - mixture.edges[corpus]
        self._blocks = -(-self._samples // BLOCK)
        self._cached_blocks: dict[int, np.ndarray] = {}
        # Remote samples are read by several threads, which would each filter the block.
        self._lock = threading.Lock()
        if self._slots > _MOST_REPEATS * self._samples:
            self._quota = 0
        elif self._blocks == 1:
            self._quota = len(self._block(0))
        else:
            share = unseen_share(mixture, corpus, self._reached)
            expected = share * (self._samples // self._blocks)
            self._quota = max(math.floor(expected - _DEVIATIONS * math.sqrt(expected * (1 - share))), 0)

    def __len__(self) -> int:
        return self._quota * self._blocks

    def __getitem__(self, index: int) -> int:
        block = self._block(index // self._quota)
        return int(block[index % self._quota % len(block)])

    def _block(self, block: int) -> np.ndarray:
        with self._lock:
            if block not in self._cached_blocks:
                # A step's samples may lie on both sides of a block's end.
                self._cached_blocks = dict(list(self._cached_blocks.items())[-1:]) | {block: self._find_unseen(block)}
            return self._cached_blocks[block]

    def _find_unseen(self, block: int) -> np.ndarray:
        """Returns the samples of one block that the epoch has not reached."""
        samples = self._samples
        size = self._samples // self._blocks
        first_slot = self._mixture.edges[self._corpus]
        shuffle = derive_seed("unseen", self._seed, self._corpus)
        left = samples_at(np.arange(block * size, (block + 1) * size), samples, shuffle, 0)
        for repeat in range(-(-self._slots // samples)):
            slots = repeat * samples + places_of(left, samples, self._corpus, repeat)
            is_seen = slots < self._slots
            positions = places_of(first_slot + slots[is_seen], len(self._mixture), self._seed, self._epoch)
            is_seen[is_seen.copy()] = positions < self._reached
            left = left[~is_seen]
        return left
