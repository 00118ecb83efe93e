"""The learning rate as a pure function of the step."""

import math

from raynpu.config.optimization import ConstantSchedule, ScheduleConfig, StepSchedule, WsdSchedule


def rate_factor(schedule: ScheduleConfig, step: int, total_steps: int) -> float:
    """Returns the fraction of the peak learning rate at `step`, which counts from 1.

    A decay reaches its floor just after its last step.
    """
    warmup = schedule.warmup_steps
    if step <= warmup:
        shapes = {"linear": step / warmup, "log": math.log1p(step) / math.log1p(warmup), "constant": 0.0}
        return schedule.warmup_start + (1 - schedule.warmup_start) * shapes[schedule.warmup_shape]
    if isinstance(schedule, ConstantSchedule):
        return 1.0
    if isinstance(schedule, StepSchedule):
        return schedule.gamma ** sum(step > milestone for milestone in schedule.milestones)
    if isinstance(schedule, WsdSchedule):
        start = max(total_steps - (schedule.decay_steps or total_steps // 5), warmup)
        end = total_steps
    else:
        start = warmup
        end = schedule.decay_steps or total_steps
    done = min(max(step - 1 - start, 0) / max(end - start, 1), 1.0)
    remaining = (
        (1 + math.cos(math.pi * done)) / 2 if schedule.name == "cosine" else (1 - done) ** getattr(schedule, "power", 1)
    )
    return schedule.min_lr_ratio + (1 - schedule.min_lr_ratio) * remaining
