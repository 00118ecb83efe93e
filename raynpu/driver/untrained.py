"""Carries what a published model has beside its text model from the source into the run, and on into its exports."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from raynpu.sources.source import Source
from raynpu.sources.tokenizer_checks import tokenizer_of
from raynpu.storage import Location

if TYPE_CHECKING:
    from raynpu.checkpoint.manifest import Base
    from raynpu.driver.plan import Plan
    from raynpu.models.causal_lm.hf.untrained import Untrained
    from raynpu.models.causal_lm.hf.wrapper import Wrapper
    from raynpu.tasks.base import Task


def with_untrained_parts(plan: Plan, source: Source | None, run: Location) -> Plan:
    """Copies the source's untrained parts into a new run. Returns the plan with `model.untrained` set for that copy."""
    if not hasattr(plan.config.model, "untrained") or tokenizer_of(plan.task) is None:
        return plan
    from raynpu.sources.untrained_copy import LostParts, keep_untrained, untrained_of

    try:
        untrained = untrained_of(source, plan.task) if source else None
        checksum = keep_untrained(untrained, run) if untrained else None
    except LostParts:
        if not plan.config.model.text_only:
            raise
        # An export that wants them after all is then refused.
        checksum = plan.config.model.untrained
    model = plan.config.model.model_copy(update={"untrained": checksum})
    return replace(plan, config=plan.config.model_copy(update={"model": model}))


def untrained_for_export(task: Task, source: Source) -> Untrained | None:
    """Returns the untrained parts that an export of the source is to have, or None."""
    if tokenizer_of(task) is None or getattr(task.config.model, "text_only", True):
        return None
    from raynpu.sources.untrained_copy import untrained_of

    return untrained_of(source, task)


def wrapper_of_base(task: Task, source: Source, base: Base) -> Wrapper | None:
    """Returns the wrapper over which peft will load the source's adapter, or None if that base is a plain model."""
    from raynpu.models.causal_lm.hf.weight_files import stated_config
    from raynpu.models.causal_lm.hf.wrapper import wrapper_of

    if base.pretrained:
        return wrapper_of(stated_config(base.pretrained))
    # The user will export such a base first.
    untrained = untrained_for_export(task, source)
    return untrained.wrapper if untrained else None
