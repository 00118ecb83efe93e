"""Combines several corpora into one dataset. Each sample is a pure function of its index."""

from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np

from raynpu.data.order import sample_at
from raynpu.data.text.chat.rows import ChatRows
from raynpu.data.text.packing import Packed
from raynpu.data.text.windows import PackedWindows, Scored, ScoredWindows, Windows
from raynpu.errors import InputError

_MOST_SAMPLES = 1 << 62

# One corpus's training samples.
Source = Windows | ChatRows
# One corpus's samples for evaluation.
ScoredPart = ScoredWindows | PackedWindows | ChatRows


class Mixture:
    """A weighted mixture of corpora for training.

    Each corpus fills its weight's share of an epoch, which is just long enough to hold every sample at least once.
    """

    def __init__(self, parts: Sequence[Source], weights: Sequence[float | None]) -> None:
        self.parts = parts
        shares = [Fraction(str(weight or len(part))) for part, weight in zip(parts, weights, strict=True)]
        scale = max(len(part) / share if share else Fraction(0) for part, share in zip(parts, shares, strict=True))
        self.edges = list(accumulate((round(share * scale) for share in shares), initial=0))
        if self.edges[-1] > _MOST_SAMPLES:
            raise InputError("The weights in data.train are too far apart. Leave out the corpus with the smallest.")

    def __len__(self) -> int:
        return self.edges[-1]

    def __getitem__(self, index: int) -> np.ndarray | Packed:
        part, within = self.locate(index)
        return part[within]

    def locate(self, index: int) -> tuple[Source, int]:
        """Returns the corpus that a sample is from, and its index there."""
        corpus = bisect_right(self.edges, index) - 1
        part = self.parts[corpus]
        # The last, partial repeat of a corpus is spread over all of it.
        return part, sample_at(index - self.edges[corpus], len(part), corpus)

    def fingerprint(self) -> str:
        return " + ".join(
            f"{slots} samples of {part.fingerprint()}"
            for part, slots in zip(self.parts, np.diff(self.edges), strict=True)
        )


class Interleaved:
    """Every evaluation sample of every corpus, once. The corpora alternate, so that `eval.max_samples` reaches each."""

    def __init__(self, parts: Sequence[ScoredPart]) -> None:
        self.parts = parts

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, index: int) -> Scored | Packed:
        turn = 0
        for length in sorted(set(map(len, self.parts))):
            left = [corpus for corpus, part in enumerate(self.parts) if len(part) >= length]
            if index < (length - turn) * len(left):
                corpus = left[index % len(left)]
                return self.parts[corpus][turn + index // len(left)]._replace(corpus=corpus)
            index = index - (length - turn) * len(left)
            turn = length
        raise IndexError(index)
