"""The rules for what may be deleted, overwritten or resumed in a run folder. docs/checkpoints.md explains them.

Each rule is a pure function. Callers gather the facts, and act on the answer.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from raynpu.errors import InputError


@dataclass(frozen=True)
class SavedCheckpoint:
    """The facts that the rules need about an intact checkpoint. A lower `score` is better."""

    score: float | None = None
    skipped_steps: Collection[int] = ()
    # The step since which the run has been scored in the same way. Scores are comparable only if this is equal.
    scores_since: int = 0
    # The step up to which the devices' results had been checked. None if the run had no checks.
    trusted_step: int | None = None


@dataclass
class CheckpointInventory:
    """The state of each of a run's checkpoints, by step."""

    good: dict[int, SavedCheckpoint] = field(default_factory=dict)
    # Checkpoints that were committed and are unreadable or missing, each with the reason.
    damaged: dict[int, str] = field(default_factory=dict)
    # Folders of a save or a deletion that was cut short.
    unfinished: set[int] = field(default_factory=set)
    deleted: set[int] = field(default_factory=set)
    pinned: set[int] = field(default_factory=set)

    @property
    def latest(self) -> int | None:
        return max(self.good, default=None)

    @property
    def best(self) -> int | None:
        """The step of the best checkpoint among those that were scored in the same way as the newest."""
        return None if self.latest is None else self.best_of(self.good[self.latest].scores_since)

    def best_of(self, scores_since: int) -> int | None:
        """Returns the step with the lowest score among the checkpoints that have this `scores_since`."""
        alike = {step: saved.score for step, saved in self.good.items() if saved.scores_since == scores_since}
        scores = [(score, step) for step, score in alike.items() if score is not None]
        return min(scores)[1] if scores else None


def steps_to_delete(held: CheckpointInventory, keep: int | None, rollback_steps: int | None) -> list[int]:
    """Returns the steps that retention may delete. Pinned checkpoints are kept, and damaged ones too, for repair."""
    if held.latest is None:
        return []
    bests = map(held.best_of, {saved.scores_since for saved in held.good.values()})
    kept = {*sorted(held.good)[-(keep or 0) :], *bests, *held.pinned}
    # A wrong device would take the run back to its last check, and the best up to there would then count again.
    trusted = last_trusted(held, held.latest) or 0
    kept |= {trusted, CheckpointInventory({step: saved for step, saved in held.good.items() if step <= trusted}).best}
    if rollback_steps:
        # Keep the checkpoint that a loss spike in the next step would roll back to.
        target = max((step for step in held.good if step <= held.latest + 1 - rollback_steps), default=min(held.good))
        kept |= {target, last_trusted(held, target)}
    return sorted(step for step in (held.good.keys() - kept) | held.unfinished if step < held.latest)


def last_trusted(held: CheckpointInventory, step: int) -> int | None:
    """Returns where the checkpoint of `step` must go back to if a device proves wrong.

    That is the newest checkpoint that had been checked, or 0 for the run's start. None means that it has been lost.
    """
    trusted = held.good[step].trusted_step
    if trusted is None:
        return step
    return max((earlier for earlier in held.good if earlier <= trusted), default=None) if trusted else 0


def check_start(held: CheckpointInventory, usable: Collection[int], run: str) -> None:
    """Raises if the run has checkpoints and none is usable, so that it never silently restarts from step 0."""
    if (held.damaged or held.good) and not usable:
        unusable = {step: f"Step {step} took a step that skipped_steps.json lists" for step in held.good} | held.damaged
        reasons = [f"{unusable[step]}." for step in sorted(unusable, reverse=True)[:5]]
        remedy = "Nothing was changed. Repair or restore one of them, or choose a new run.name to start from step 0."
        raise InputError("\n".join([f"The run {run} cannot resume: none of its checkpoints opens.", *reasons, remedy]))


def rollback_target(held: CheckpointInventory, spike: int, skip: int) -> int | None:
    """Returns the checkpoint to roll back to after a loss spike, or None if there is none.

    This is normally the newest one at least `skip` steps before the spike. A later one is chosen if it is pinned, or if
    the checkpoint that would have been used is deleted or damaged or never existed.
    """
    wanted = spike - skip
    earlier = [step for step in held.good if step <= wanted]
    later = [step for step in held.good if wanted < step < spike]
    if pinned := held.pinned.intersection(later):
        return max(pinned)
    target = max(earlier, default=None)
    is_far = target is None or any(target < step <= wanted for step in held.deleted | held.damaged.keys())
    return min(later) if is_far and later else target


def invalidated_checkpoints(held: CheckpointInventory, skipped: Collection[int]) -> list[int]:
    """Returns the checkpoints that include a step which the spike guard has since skipped. Raises if one is pinned."""
    invalidated = []
    for step, saved in held.good.items():
        if any(skip <= step and skip not in saved.skipped_steps for skip in skipped):
            invalidated.append(step)
    if pinned := held.pinned.intersection(invalidated):
        raise InputError(
            f"The checkpoint of step {min(pinned)} is pinned, and it took a step that skipped_steps.json lists.\n"
            "Move that checkpoint out of the run folder, or take the step off the list."
        )
    return sorted(invalidated)


class LeaseLost(OSError):
    """This job has lost the run's lease, and must never write to the run again."""


class FolderGone(OSError):
    """The run folder is missing. It may come back, for example when its storage is mounted again."""


def check_lease(holder: object, token: str, entries: Collection[str], run: str) -> None:
    """Raises unless this job's `token` holds the lease. `entries` are the names in the run folder."""
    if holder == token:
        return
    if holder is None and not entries:
        raise FolderGone(f"The run folder {run} has vanished: it was removed, or its storage is not mounted")
    # A job that took over and has ended leaves no lease.
    raise LeaseLost(f"Another job has taken the run {run} over, or its lease.json was removed")


Stamp = tuple[int, int]


def check_data(then: Mapping[str, Stamp | None], now: Mapping[str, Stamp | None]) -> None:
    """Raises if a data file has changed or vanished. A stamp is a file's size and modification time."""
    for path, stamp in then.items():
        if now[path] != stamp:
            raise InputError(
                f"{path} {'has changed' if now[path] else 'is gone'} since this job began, so the job stops. "
                "No checkpoint holds a step that was taken since.\nPut the data back as it was, and run it again."
            )


def model_is_current(exported_steps: Collection[int | None], result_step: int) -> bool:
    """Returns whether `model/` holds the result's step, according to every record of the exported step."""
    return set(exported_steps) == {result_step}
