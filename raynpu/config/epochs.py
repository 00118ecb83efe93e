"""Converts the lengths and intervals that a config gives in epochs, tokens or a share of the run to steps."""

import math
from typing import Any

from raynpu.config.phases import Phase, phases_of, steps_in_phases
from raynpu.config.schema import Config


def in_steps(config: Config, samples: int) -> Config:
    """Returns the config with every length and interval in steps. `samples` is the size of an epoch."""
    phases = phases_of(config)
    has_contexts = any(phase.seq_len for phase in config.train.phases)

    def steps(epochs: float) -> int:
        # An epoch is as many tokens as the samples of the first context hold.
        sizes = [phase.batch_size * (phase.seq_len or 1 if has_contexts else 1) for phase in phases]
        return _steps_to_reach(epochs * samples * (phases[0].seq_len or 1 if has_contexts else 1), phases, sizes)

    changes = {}
    if config.train.tokens:
        last = _steps_to_reach(config.train.tokens, phases, [p.batch_size * (p.seq_len or 1) for p in phases])
        changes["train"] = config.train.model_copy(update={"steps": last, "tokens": None})
    for name, in_epochs, key in (
        ("train", "epochs", "steps"),
        ("schedule", "warmup_epochs", "warmup_steps"),
        ("eval", "every_epochs", "every"),
        ("checkpoint", "every_epochs", "every"),
    ):
        section: Any = getattr(config, name)
        if epochs := getattr(section, in_epochs):
            changes[name] = section.model_copy(update={key: steps(epochs), in_epochs: None})
    schedule: Any = changes.get("schedule", config.schedule)
    if schedule.warmup_ratio:
        total = changes.get("train", config.train).steps or 0
        warmup = math.ceil(round(schedule.warmup_ratio * total, 9))
        changes["schedule"] = schedule = schedule.model_copy(update={"warmup_steps": warmup, "warmup_ratio": None})
    if epochs := getattr(schedule, "milestone_epochs", ()):
        milestones = (*getattr(schedule, "milestones", ()), *map(steps, epochs))
        changes["schedule"] = schedule.model_copy(update={"milestones": milestones, "milestone_epochs": ()})
    return config.model_copy(update=changes)


def epochs_taken(config: Config, samples: int) -> float:
    """Returns how many passes over the data the run's whole steps amount to."""
    phases = phases_of(config)
    counts = steps_in_phases(phases, in_steps(config, samples).train.steps or 0)
    taken = sum(count * phase.batch_size * (phase.seq_len or 1) for count, phase in zip(counts, phases, strict=True))
    return taken / (samples * (phases[0].seq_len or 1))


def _steps_to_reach(total: float, phases: list[Phase], sizes: list[int]) -> int:
    """Returns the steps needed to reach `total`, where a step of each phase adds that phase's entry of `sizes`."""
    index = 0
    while index + 1 < len(phases):
        whole = (phases[index + 1].first_step - phases[index].first_step) * sizes[index]
        if total <= whole:
            break
        total = total - whole
        index = index + 1
    # The rounding keeps 0.1 x 30 from counting as more than 3.
    return max(phases[index].first_step - 1 + math.ceil(round(total / sizes[index], 9)), 1)
