"""Restates in steps whatever a config gives in epochs."""

import math
from typing import Any

from raynpu.config.schema import Config


def in_steps(config: Config[Any, Any], samples: int) -> Config[Any, Any]:
    def steps(epochs: float) -> int:
        # The rounding keeps 0.1 x 30 from counting as more than 3.
        return max(math.ceil(round(epochs * samples / config.train.batch_size, 9)), 1)

    changes = {}
    for name, in_epochs, key in (
        ("train", "epochs", "steps"),
        ("schedule", "warmup_epochs", "warmup_steps"),
        ("eval", "every_epochs", "every"),
        ("checkpoint", "every_epochs", "every"),
    ):
        section = getattr(config, name)
        if epochs := getattr(section, in_epochs):
            changes[name] = section.model_copy(update={key: steps(epochs), in_epochs: None})
    schedule = changes.get("schedule", config.schedule)
    if epochs := getattr(schedule, "milestone_epochs", ()):
        milestones = (*getattr(schedule, "milestones", ()), *map(steps, epochs))
        changes["schedule"] = schedule.model_copy(update={"milestones": milestones, "milestone_epochs": ()})
    return config.model_copy(update=changes)
