"""The sample order of a run whose phases change the context length or the corpus weights.

Checkpoints rely on this order, so it must never change. When the weights change, each corpus continues where it
stopped. A new context length cuts the text into different samples, and so starts a new shuffle.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from raynpu.config.phases import Phase
from raynpu.data.order import derive_seed, sample_at
from raynpu.data.text.corpus import Splits
from raynpu.data.text.mixture import Mixture, Source
from raynpu.data.text.packing import Packed
from raynpu.data.text.unseen import UnseenSamples, unseen_share
from raynpu.errors import InputError


@dataclass(frozen=True)
class _Cursor:
    """A position in a corpus's endless stream: the samples that an earlier mixture left, then shuffled epochs."""

    source: Source
    seed: int
    unseen: UnseenSamples | tuple[()] = ()
    taken: int = 0

    def index_of(self, draw: int) -> int:
        draw += self.taken
        if draw < len(self.unseen):
            return self.unseen[draw]
        return sample_at(draw - len(self.unseen), len(self.source), self.seed)


@dataclass(frozen=True)
class Blend:
    """The run's samples from `first_position` on. The corpora are interleaved evenly, in their exact shares."""

    first_position: int
    shares: dict[str, Fraction]
    cursors: dict[str, _Cursor]

    @property
    def parts(self) -> list[Source]:
        return [self.cursors[name].source for name in self.shares]

    def __len__(self) -> int:
        return 1 << 62

    def __getitem__(self, position: int) -> np.ndarray | Packed:
        source, index = self.locate(position)
        return source[index]

    def locate(self, position: int) -> tuple[Source, int]:
        """Returns the corpus that the sample at a position is from, and its index there."""
        left = position - self.first_position
        rest = Fraction(1)
        for name, share in self.shares.items():
            draw = math.floor(left * share / rest)
            if math.floor((left + 1) * share / rest) > draw:
                return self.cursors[name].source, self.cursors[name].index_of(draw)
            left = left - draw
            rest = rest - share
        raise AssertionError("The last corpus takes every position that is left.")

    def draws_before(self, position: int) -> dict[str, int]:
        """Returns how many samples this blend takes from each corpus before that position."""
        left = position - self.first_position
        rest = Fraction(1)
        draws = {}
        for name, share in self.shares.items():
            draws[name] = math.floor(left * share / rest)
            left = left - draws[name]
            rest = rest - share
        return draws


class PhasedText:
    """The training samples of each phase of a run."""

    def __init__(self, splits: Splits, phases: list[Phase], seed: int) -> None:
        self._splits = splits
        self._phases = phases
        self._seed = seed
        self._shares = [self._shares_of(phase) for phase in phases]
        # One for each phase. It is None until a phase changes the config's context length or weights.
        self.blends: list[Blend | None] = [None]
        for index in range(1, len(phases)):
            self.blends.append(self._blend(index))

    def mixture(self, index: int) -> list[tuple[Source, Fraction]]:
        """Returns the samples and the share of each corpus in the phase with that index."""
        return [(self._source(name, self._phases[index]), share) for name, share in self._shares[index].items()]

    def usage(self, samples: list[int]) -> list[dict[str, Any]]:
        """Returns each corpus's tokens, epochs and share of repeats, given the number of samples in each phase."""
        tokens: dict[str, float] = defaultdict(float)
        epochs: dict[str, float] = defaultdict(float)
        # The unseen share of each corpus in each shuffle. Shuffles are independent, so the shares multiply.
        unseen: list[dict[str, float]] = [defaultdict(lambda: 1.0)]
        for index, (phase, count) in enumerate(zip(self._phases, samples, strict=True)):
            if index and phase.seq_len != self._phases[index - 1].seq_len:
                unseen.append(defaultdict(lambda: 1.0))
            for corpus, (name, share) in enumerate(self._shares[index].items()):
                passes = count * share / len(self._source(name, phase))
                tokens[name] += float(count * share * (phase.seq_len or 0))
                epochs[name] += float(passes)
                opening = self._splits.get("train")
                if self.blends[index] is None and isinstance(opening, Mixture) and count:
                    unseen[-1][name] = unseen_share(opening, corpus, phase.first_position + count)
                else:
                    unseen[-1][name] = max(unseen[-1][name] - float(passes), 0)
        rows = []
        for name in (name for name in tokens if tokens[name]):
            seen = 1 - math.prod(shuffle[name] for shuffle in unseen)
            repeated = round(max(1 - seen / epochs[name], 0), 6)
            rows.append({"name": name, "tokens": round(tokens[name]), "epochs": epochs[name], "repeated": repeated})
        return rows

    def _source(self, name: str, phase: Phase) -> Source:
        assert phase.seq_len is not None
        return self._splits.source(name, phase.seq_len)

    def _shares_of(self, phase: Phase) -> dict[str, Fraction]:
        stated = self._splits.weights()
        where = f"The phase from step {phase.first_step}"
        if unknown := sorted(phase.weights.keys() - stated.keys()):
            raise InputError(f"{where} weights {unknown[0]!r}. The corpora of data.train are: {', '.join(stated)}.")
        weights = stated | phase.weights
        if phase.weights and (lacking := [name for name, weight in weights.items() if weight is None]):
            raise InputError(f"{where} must give a weight for {lacking[0]!r} too, since data.train gives none.")
        sizes = Counter[str]()
        for name in (name for name, weight in weights.items() if weight != 0):
            source = self._source(name, phase)
            self._splits.check_trainable(source)
            sizes[name] = len(source)
        if not sizes:
            raise InputError(f"{where} must give some corpus a weight above 0.")
        shares = {name: Fraction(str(weights[name] or size)) for name, size in sizes.items()}
        return {name: share / sum(shares.values()) for name, share in shares.items()}

    def _blend(self, index: int) -> Blend | None:
        phase = self._phases[index]
        before = self.blends[-1]
        shares = self._shares[index]
        if phase.seq_len != self._phases[index - 1].seq_len:
            cursors = {}
        elif shares == self._shares[index - 1]:
            return before
        elif before is None:
            cursors = self._cursors_after_opening(phase.first_position)
        else:
            draws = before.draws_before(phase.first_position)
            cursors = {name: replace(c, taken=c.taken + draws.get(name, 0)) for name, c in before.cursors.items()}
        for name in shares.keys() - cursors.keys():
            source = self._source(name, phase)
            cursors[name] = _Cursor(source, self._seed_for(source, phase.first_position))
        return Blend(phase.first_position, shares, cursors)

    def _cursors_after_opening(self, position: int) -> dict[str, _Cursor]:
        """Returns where each corpus continues when the first phase's mixture ends at `position`."""
        opening = self._splits.get("train")
        names = list(self._shares[0])
        if not isinstance(opening, Mixture):
            return {names[0]: _Cursor(self._source(names[0], self._phases[0]), self._seed, taken=position)}
        return {
            name: _Cursor(
                source, self._seed_for(source, position), UnseenSamples(opening, corpus, position, self._seed)
            )
            for corpus, (name, source) in enumerate(zip(names, opening.parts, strict=True))
        }

    def _seed_for(self, source: Source, position: int) -> int:
        # The seed depends on the content, since a corpus may be moved or renamed between two jobs.
        return derive_seed("phase", self._seed, position, source.fingerprint())
