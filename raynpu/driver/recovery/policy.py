"""The recovery policy: a function from what has happened to what to do next. docs/recovery.md has it in words."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Literal

from raynpu.accelerators.npu.error_codes import codes_in
from raynpu.distributed.rank_info import Place
from raynpu.driver.recovery.failure import Failure

# With `recovery.max_failures=auto`: the restarts that may follow each other while the run gets no further.
RESTARTS_WITHOUT_PROGRESS = 5
_BRIEF_STEPS = 3
# The signature of a device that is set aside to see whether the wrong results end. Only a passed check confirms that.
WRONG_RESULTS = "wrong results"
_AFTER_A_CHECK = 2**62

CanDoWithout = Callable[[Collection[Place]], bool]


@dataclass(frozen=True)
class FailedAttempt:
    """A failure, and the attempt that it ended."""

    failure: Failure
    # The step that the attempt began from, and the last one that it finished. Both are None if it never trained.
    resumed_from: int | None = None
    reached: int | None = None
    # Whether it began so soon after other ranks had ended that those may still have held the devices.
    devices_may_be_busy: bool = False
    # The step that the run has gone back to, if a wrong result has put the later ones in doubt.
    went_back_to: int | None = None


@dataclass(frozen=True)
class Exclusion:
    """A device or node that the run avoids, with the signature of the failure that it is blamed for."""

    place: Place
    reason: str
    signature: str
    # While the place is only suspected: the step that the run must pass without it, to confirm the fault.
    confirm_after_step: int | None = None
    # Whether the device's own check has failed, which nothing later disproves.
    is_certain: bool = False
    # Whether it works, and is merely slow.
    is_straggler: bool = False


@dataclass(frozen=True)
class History:
    """Everything that the policy knows: the job's failures so far, and what it has concluded from them."""

    failed_attempts: tuple[FailedAttempt, ...] = ()
    exclusions: tuple[Exclusion, ...] = ()
    # The signatures of failures that recurred on other devices, and so come from the data or the code.
    not_hardware: frozenset[str] = frozenset()

    @property
    def places(self) -> frozenset[Place]:
        return frozenset(exclusion.place for exclusion in self.exclusions)


@dataclass(frozen=True)
class Decision:
    """What to do after a failure, and the history that includes that failure."""

    history: History
    # "wait" is a restart after a pause, which counts as no failure.
    action: Literal["restart", "wait", "stop"]
    # For a stop, why. For a restart, how much of the budget it takes.
    explanation: str = ""


def after_failure(
    history: History, failed: FailedAttempt, max_failures: Literal["auto"] | int | None, can_do_without: CanDoWithout
) -> Decision:
    """Decides whether to restart, wait or stop after a failure, and which places to exclude or readmit."""
    failure = failed.failure
    if _is_waiting_for_devices(history, failed):
        return Decision(history, "wait")
    earlier = history.failed_attempts[-1].failure if history.failed_attempts else None
    history = replace(history, failed_attempts=(*history.failed_attempts, failed))
    if failure.repeats:
        return Decision(history, "stop", "No device is at fault." if failure.cause == "outage" else "")
    if failure.cause == "device":
        history = _exclude_proven(history, failure, can_do_without)
        if not can_do_without(history.places):
            return Decision(history, "stop", "There is no spare device, and cluster.workers allows no fewer.")
    elif failed.went_back_to is not None:
        history, reason_to_stop = _narrow_down(history, can_do_without)
        if reason_to_stop:
            return Decision(history, "stop", reason_to_stop)
    else:
        before = history
        updated = _on_recurrence(history, failure, can_do_without)
        history = _suspect(history, can_do_without) if updated is None else updated
        is_same = earlier is not None and (earlier.signature, earlier.step) == (failure.signature, failure.step)
        has_moved = bool(history.places - before.places)
        recurred_elsewhere = bool(before.places - history.places) and not has_moved
        if is_same and recurred_elsewhere:
            return Decision(history, "stop", "It failed in the same way on other devices, so they are not to blame.")
        if is_same and not has_moved and failure.cause in ("error", "memory"):
            return Decision(history, "stop", "It failed in the same way after a restart, so it is not tried again.")
    return _within_budget(history, max_failures)


def after_step(history: History, step: int) -> History:
    """Confirms each suspicion once the run has got far enough without the suspected place."""
    exclusions = [
        replace(e, confirm_after_step=None) if e.confirm_after_step and step > e.confirm_after_step else e
        for e in history.exclusions
    ]
    return replace(history, exclusions=tuple(exclusions))


def after_check(history: History) -> History:
    """Confirms a device that was set aside for wrong results, since the others have passed their check without it."""
    exclusions = [
        replace(e, confirm_after_step=None) if e.signature == WRONG_RESULTS else e for e in history.exclusions
    ]
    return replace(history, exclusions=tuple(exclusions))


def is_on_trial(exclusion: Exclusion) -> bool:
    """Returns whether the place is set aside to see whether the wrong results end without it."""
    return exclusion.signature == WRONG_RESULTS and exclusion.confirm_after_step is not None


def after_straggler(history: History, rank: int, place: Place, text: str, can_do_without: CanDoWithout) -> History:
    """Excludes a slow rank's device, if the job can do without it.

    A rank that is slow on a second device too has slower work, so its first device is readmitted instead.
    """
    signature = straggler_signature(rank)
    if any(exclusion.signature == signature for exclusion in history.exclusions):
        return _readmit(history, signature)
    if signature in history.not_hardware or not can_do_without(history.places | {place}):
        return history
    return replace(history, exclusions=(*history.exclusions, Exclusion(place, text, signature, is_straggler=True)))


def straggler_signature(rank: int) -> str:
    return f"straggler {rank}"


def without_suspicions(history: History) -> History:
    """Readmits suspected and slow devices, for when no spare is available."""
    needed = tuple(e for e in history.exclusions if e.confirm_after_step is None and not e.is_straggler)
    return replace(history, exclusions=needed)


def _is_waiting_for_devices(history: History, failed: FailedAttempt) -> bool:
    """Returns whether the failure may only mean that ranks which have just ended still hold the devices."""
    if not failed.devices_may_be_busy:
        return False
    # Memory that runs out at the start may be held by a killed rank, but only if the model has fitted before.
    has_fitted = any(earlier.reached is not None for earlier in history.failed_attempts)
    failure = failed.failure
    return failure.cause == "busy" or (failure.cause == "memory" and failure.repeats and has_fitted)


def _exclude_proven(history: History, failure: Failure, can_do_without: CanDoWithout) -> History:
    """Excludes the devices that have proven bad, or their node if its devices have failed twice in a row."""
    earlier = history.failed_attempts[-2].failure if len(history.failed_attempts) > 1 else None
    failed_nodes = {place.node for place in earlier.suspects} if earlier and earlier.cause == "device" else set()
    places = {Place(place.node) if place.node in failed_nodes else place for place in failure.suspects}
    if not can_do_without(history.places | places):
        places = set(failure.suspects)
    if not can_do_without(history.places | places):
        history = without_suspicions(history)
    reason = failure.headline
    proven = [Exclusion(place, reason, failure.signature, is_certain=True) for place in sorted(places, key=str)]
    return replace(history, exclusions=(*history.exclusions, *proven))


def _narrow_down(history: History, can_do_without: CanDoWithout) -> tuple[History, str]:
    """Handles a wrong result that any of several devices may have caused, by setting one aside at a time.

    Returns the new history, and why the job must stop if it must.
    """
    went_back_to = history.failed_attempts[-1].went_back_to
    failures = [failed.failure for failed in history.failed_attempts if failed.went_back_to == went_back_to]
    history = replace(history, exclusions=tuple(e for e in history.exclusions if not is_on_trial(e)))
    if len(failures) == 1:
        # It may have been a single flipped bit, which going back has undone.
        return history, ""
    always_there = frozenset.intersection(*(failure.suspects for failure in failures))
    if not always_there:
        return history, (
            "The results differ between any devices, so none is to blame. If the task's code computes something else "
            "on each rank on purpose, set recovery.verify_every=null."
        )
    place = min(always_there, key=str)
    if not can_do_without(history.places | {place}):
        suspects = " or ".join(sorted(map(str, always_there)))
        return history, f"The wrong device is {suspects}, and there is no spare to settle which."
    trial = Exclusion(place, failures[-1].headline, WRONG_RESULTS, _AFTER_A_CHECK)
    return replace(history, exclusions=(*history.exclusions, trial)), ""


def _on_recurrence(history: History, failure: Failure, can_do_without: CanDoWithout) -> History | None:
    """Handles a failure that recurs while its suspect is excluded: either the whole node is bad, or no device is.

    Returns None for any other failure.
    """
    tried = next((e for e in history.exclusions if e.confirm_after_step and e.signature == failure.signature), None)
    if tried is None:
        return None
    node = Place(tried.place.node)
    others = tuple(e for e in history.exclusions if e is not tried)
    is_on_that_node = all(node.covers(place) for place in failure.suspects)
    if is_on_that_node and can_do_without({node, *(exclusion.place for exclusion in others)}):
        return replace(history, exclusions=(*others, replace(tried, place=node)))
    return _readmit(history, failure.signature)


def _suspect(history: History, can_do_without: CanDoWithout) -> History:
    """Provisionally excludes a place that has failed twice, to test whether the failure recurs without it."""
    *before, latest = history.failed_attempts
    failure = latest.failure
    place = _failed_back_to_back(before, latest)
    if place is None:
        place = _failed_again(history, before, latest)
    if place is None or not can_do_without(history.places | {place}):
        return history
    confirm_after_step = max(failure.step, 1)
    if _is_back_to_back(before[-1], latest):
        confirm_after_step = max(confirm_after_step, before[-1].failure.step)
    if not codes_in(failure.text):
        # It may be a bug that occurs after a fixed number of steps, on any device.
        confirm_after_step += 2 * max((latest.reached or 0) - (latest.resumed_from or 0), 0)
    reason = f"It failed there twice. {failure.headline}"
    return replace(
        history, exclusions=(*history.exclusions, Exclusion(place, reason, failure.signature, confirm_after_step))
    )


def _failed_back_to_back(before: list[FailedAttempt], latest: FailedAttempt) -> Place | None:
    """Returns the one device, or else the one node, that two failures without progress between them have in common."""
    if not before or not _is_back_to_back(before[-1], latest):
        return None
    one = _suspects_of(before[-1].failure)
    other = _suspects_of(latest.failure)
    if len(common := one & other) == 1:
        return next(iter(common))
    nodes = {place.node for place in common or (one | other)}
    return Place(nodes.pop()) if one and other and len(nodes) == 1 else None


def _failed_again(history: History, before: list[FailedAttempt], latest: FailedAttempt) -> Place | None:
    """Returns a place that failed earlier too, unless that failure was since seen elsewhere or came from outside."""
    failure = latest.failure
    suspects = _suspects_of(latest.failure)
    if len(suspects) != 1 or failure.from_outside or failure.signature in history.not_hardware:
        return None
    for failed in reversed(before):
        earlier = failed.failure
        if _suspects_of(earlier) == suspects and not earlier.from_outside:
            return next(iter(suspects))
        if earlier.signature == failure.signature:
            return None
    return None


def _is_back_to_back(earlier: FailedAttempt, latest: FailedAttempt) -> bool:
    return latest.failure.step <= earlier.failure.step


def _suspects_of(failure: Failure) -> frozenset[Place]:
    return frozenset() if failure.cause in ("peer", "lost", "outage", "memory") else failure.suspects


def _readmit(history: History, signature: str) -> History:
    """Lifts the uncertain exclusions for a signature, and notes that the hardware does not cause that failure."""
    kept = tuple(e for e in history.exclusions if e.signature != signature or e.is_certain)
    return replace(history, exclusions=kept, not_hardware=history.not_hardware | {signature})


def _within_budget(history: History, max_failures: Literal["auto"] | int | None) -> Decision:
    """Decides to restart while `recovery.max_failures` allows it, and otherwise to stop."""
    if max_failures == "auto":
        count = _failures_since_progress(history.failed_attempts)
        limit = RESTARTS_WITHOUT_PROGRESS
        if count > limit:
            return Decision(history, "stop", f"That makes {count} failures without getting any further.")
        return Decision(history, "restart", f"restart {len(history.failed_attempts)}")
    count = len(history.failed_attempts)
    if max_failures is not None and count > max_failures:
        return Decision(history, "stop", f"That is more failures than recovery.max_failures={max_failures}.")
    if max_failures is None:
        return Decision(history, "restart", f"restart {count}")
    return Decision(history, "restart", f"restart {count} of {max_failures}")


def _failures_since_progress(failed_attempts: tuple[FailedAttempt, ...]) -> int:
    """Counts the failures since the run last made progress.

    An attempt has made progress if it began from a later step, or got further, than any before it.
    """
    count = 0
    latest_start = 0
    furthest = 0
    for failed in failed_attempts:
        start = failed.resumed_from or 0
        reached = failed.reached or 0
        # A bug in the second step of every attempt would otherwise be retried once for each step.
        is_brief = failed.failure.cause in ("error", "memory") and failed.failure.step - start <= _BRIEF_STEPS
        if (start > latest_start or reached > furthest) and not is_brief:
            count = 1
        else:
            count += 1
        latest_start = max(latest_start, start)
        furthest = max(furthest, reached)
    return count
