"""The steps that the spike guard has skipped, and where a run goes back to after a spike."""

from dataclasses import dataclass

from pydantic import ValidationError

from raynpu import rules
from raynpu.checkpoint.store import STEP_LIST
from raynpu.driver.recorder import Recorder

SKIPPED_STEPS = "skipped_steps.json"


@dataclass(frozen=True)
class Start:
    """Where an attempt begins."""

    # To resume from, best candidate first.
    checkpoints: list[int]
    skipped_steps: list[int]
    # Checkpoints to delete once the ranks have resumed.
    invalidated: list[int]
    # The first and last step that this attempt is the first to skip.
    newly_skipped: tuple[int, int] | None = None


def choose_start(held: rules.CheckpointInventory, recorder: Recorder, spike: int | None, skip: int) -> Start:
    """After a spike only one checkpoint is offered. If it proves damaged, the choice is made again."""
    skipped = _skipped_steps(recorder)
    if spike is None:
        invalidated = rules.invalidated_checkpoints(held, skipped)
        return Start(sorted(held.good.keys() - invalidated, reverse=True), skipped, invalidated)
    target = rules.rollback_target(held, spike, skip)
    first = max(spike - skip, target or 0) + 1
    skipped = sorted({*skipped, *range(first, spike + 1)})
    return Start([target] if target else [], skipped, rules.invalidated_checkpoints(held, skipped), (first, spike))


def record_rollback(start: Start, recorder: Recorder) -> None:
    assert start.newly_skipped is not None
    first, spike = start.newly_skipped
    (recorder.run.location / SKIPPED_STEPS).write_json(start.skipped_steps, indent=None)
    text = f"The loss spiked at step {spike}. Rolling back, and skipping steps {first} to {spike}."
    recorder.warn("rolled_back", text, step=spike, skipped=[first, spike])


def _skipped_steps(recorder: Recorder) -> list[int]:
    file = recorder.run.location / SKIPPED_STEPS
    try:
        return STEP_LIST.validate_json(file.read()) if file.exists() else []
    except ValidationError:
        spans = [event["skipped"] for event in recorder.run.events_named("rolled_back")]
        steps = sorted({step for first, last in spans for step in range(first, last + 1)})
        recorder.warn("warning", f"{file} is damaged. events.jsonl gives the steps to skip: {steps}.")
        return steps
