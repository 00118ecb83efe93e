"""Chooses the checkpoint that an attempt starts from, and the steps that it skips after a loss spike."""

from dataclasses import dataclass

from pydantic import ValidationError

from raynpu import rules
from raynpu.checkpoint.store import STEP_LIST
from raynpu.driver.recorder import Recorder

SKIPPED_STEPS = "skipped_steps.json"


@dataclass(frozen=True)
class Start:
    """Where an attempt begins."""

    # The steps of the checkpoints to resume from, best candidate first.
    checkpoints: list[int]
    skipped_steps: list[int]
    # Checkpoints to delete once the ranks have resumed.
    invalidated: list[int]
    # The first and last of the steps that no earlier attempt has skipped.
    newly_skipped: tuple[int, int] | None = None


def choose_start(held: rules.CheckpointInventory, recorder: Recorder, spike: int | None, skip: int) -> Start:
    """Returns where the next attempt begins. `spike` is the step of a loss spike to roll back, if there is one.

    After a spike only one checkpoint is offered. If it proves damaged, the choice is made again.
    """
    skipped = _skipped_steps(recorder)
    if spike is None:
        invalidated = rules.invalidated_checkpoints(held, skipped)
        return Start(sorted(held.good.keys() - invalidated, reverse=True), skipped, invalidated)
    target = rules.rollback_target(held, spike, skip)
    first = max(spike - skip, target or 0) + 1
    skipped = sorted({*skipped, *range(first, spike + 1)})
    return Start([target] if target else [], skipped, rules.invalidated_checkpoints(held, skipped), (first, spike))


def record_rollback(start: Start, recorder: Recorder) -> None:
    """Stores the skipped steps in the run folder, and records the rollback as an event."""
    assert start.newly_skipped is not None
    first, spike = start.newly_skipped
    (recorder.run.location / SKIPPED_STEPS).write_json(start.skipped_steps, indent=None)
    text = f"The loss spiked at step {spike}. Rolling back, and skipping steps {first} to {spike}."
    recorder.warn("rolled_back", text, step=spike, skipped=[first, spike])


def _skipped_steps(recorder: Recorder) -> list[int]:
    """Reads the steps that the run skips, from its events if their own file is damaged."""
    file = recorder.run.location / SKIPPED_STEPS
    try:
        return STEP_LIST.validate_json(file.read()) if file.exists() else []
    except ValidationError:
        spans = [event["skipped"] for event in recorder.run.events_named("rolled_back")]
        steps = sorted({step for first, last in spans for step in range(first, last + 1)})
        recorder.warn("warning", f"{file} is damaged. events.jsonl gives the steps to skip: {steps}.")
        return steps
