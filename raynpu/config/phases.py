"""The entries of `train.phases`, and the settings that they give each step."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any

from pydantic import NonNegativeFloat, PositiveInt

from raynpu.config.section import Section, changeable


class PhaseConfig(Section):
    from_step: PositiveInt = changeable(..., "Its first step.", le=10**9)
    batch_size: PositiveInt | None = changeable(None, "As `train.batch_size`.", le=2**24)
    micro_batch_size: PositiveInt | None = changeable(
        None, "As `train.micro_batch_size`. By default a longer context shrinks that in proportion."
    )
    seq_len: PositiveInt | None = changeable(None, "`lm` only: as `data.seq_len`. Evaluation keeps its own.", le=2**24)
    weights: dict[str, NonNegativeFloat] = changeable(
        {}, "`lm` only: new weights for corpora of `data.train`, by name."
    )


@dataclass(frozen=True)
class Phase:
    """The settings that hold from `first_step` until the next phase."""

    first_step: int
    batch_size: int
    micro_batch_size: int | None
    seq_len: int | None
    # The number of samples that the run takes before this phase.
    first_position: int = 0
    # The corpus weights that override those in `data.train`.
    weights: dict[str, float] = field(default_factory=dict)

    def position_at(self, step: int) -> int:
        """Returns the position of that step's first sample in the run's sample order."""
        return self.first_position + (step - self.first_step) * self.batch_size


def phases_of(config: Any) -> list[Phase]:
    """Returns the run's phases. The first is the config's own settings, and is empty if another begins at step 1."""
    train = config.train
    data = config.data
    seq_len = data.get("seq_len") if isinstance(data, dict) else getattr(data, "seq_len", None)
    phases = [Phase(1, train.batch_size, train.micro_batch_size, seq_len)]
    limit = train.micro_batch_size
    limit_seq_len = seq_len
    for change in train.phases:
        before = phases[-1]
        seq_len = change.seq_len or before.seq_len
        if change.micro_batch_size:
            limit = change.micro_batch_size
            limit_seq_len = seq_len
        is_longer = limit and limit_seq_len and seq_len > limit_seq_len
        phases.append(
            Phase(
                first_step=change.from_step,
                batch_size=change.batch_size or before.batch_size,
                micro_batch_size=max(limit * limit_seq_len // seq_len, 1) if is_longer else limit,
                seq_len=seq_len,
                first_position=before.position_at(change.from_step),
                weights=before.weights | change.weights,
            )
        )
    return phases


def phase_index(phases: list[Phase], step: int) -> int:
    return bisect_right(phases, step, key=lambda phase: phase.first_step) - 1


def steps_in_phases(phases: list[Phase], steps: int) -> list[int]:
    """Returns how many steps each phase gets in a run of that length."""
    ends = [*(min(phase.first_step, steps + 1) for phase in phases[1:]), steps + 1]
    return [max(end - phase.first_step, 0) for phase, end in zip(phases, ends, strict=True)]


def longest_context(config: Any) -> int:
    return max(phase.seq_len or 0 for phase in phases_of(config))
