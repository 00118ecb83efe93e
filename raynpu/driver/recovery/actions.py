"""Carries out what the recovery policy decides, and records it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from raynpu.distributed.rank_info import Place, RankInfo
from raynpu.driver.recorder import Recorder
from raynpu.driver.recovery import policy
from raynpu.driver.recovery.policy import Decision, Exclusion, FailedAttempt, History
from raynpu.errors import RunFailed
from raynpu.launch.launcher import GroupChange, Launcher, NoWorkers

# A place that is only suspected is not worth a longer wait for its replacement.
_WAIT_ON_SUSPICION_S = 600
_KNOWN = "known from an earlier job"


class Recovery:
    """Keeps a job's history of failures, and keeps the launcher's exclusions and the run's events in step with it."""

    def __init__(self, launcher: Launcher, recorder: Recorder) -> None:
        self._launcher = launcher
        self._recorder = recorder
        self._options = launcher.config.recovery
        self.history = History()
        self._has_no_spare = False
        # A job whose software works on no device must not take healthy ones from later jobs.
        self._software_works = False
        self._faults_to_store: list[Exclusion] = []

    def avoid_known_bad(self) -> None:
        """Excludes the devices that earlier jobs have found bad."""
        known = [
            Exclusion(place, why, _KNOWN, is_certain=True)
            for place, why in self._launcher.exclude_bad_devices().items()
        ]
        self._apply(History(exclusions=tuple(known)), "")

    def await_ranks(self, interrupted: Callable[[], bool]) -> list[RankInfo]:
        """Waits for the next attempt's ranks. Readmits suspected and slow devices if no replacement comes in time."""

        def on_wait(text: str) -> None:
            self._recorder.note("waiting", text)

        if (proven := policy.without_suspicions(self.history)) != self.history:
            try:
                return self._check_trial(self._launcher.await_ranks(on_wait, interrupted, _WAIT_ON_SUSPICION_S))
            except NoWorkers:
                self._has_no_spare = True
                self._apply(proven, "no other device has come")
        return self._launcher.await_ranks(on_wait, interrupted)

    def on_failure(self, failed: FailedAttempt, ranks: int) -> Decision:
        """Returns the policy's decision for an attempt of `ranks` ranks. `apply_decision` carries it out."""
        # Among several ranks, a fault counts as a device's only if most have passed their check.
        self._software_works |= failed.failure.cause == "device" and ranks > 1
        can_do_without = self._launcher.can_do_without if failed.failure.cause == "device" else self._can_spare
        decision = policy.after_failure(self.history, failed, self._options.max_failures, can_do_without)
        # A run that stops cannot test a new suspect, so that is not recorded.
        untested = {e for e in decision.history.exclusions if e.confirm_after_step and e not in self.history.exclusions}
        if decision.action == "stop" and untested:
            decision = replace(decision, history=replace(decision.history, exclusions=self.history.exclusions))
        return decision

    def apply_decision(self, decision: Decision) -> None:
        self._apply(decision.history, "the failure does not depend on it")

    def on_finished(self) -> None:
        """Makes the remaining suspicions final for this run, without adding them to the list of bad devices."""
        # No later step can disprove a suspicion, but none has proven it either.
        self._software_works = False
        self._apply(policy.after_step(self.history, 2**63), "")

    def on_step(self, step: int) -> None:
        """Confirms the suspicions that a finished step proves."""
        self._software_works |= step > 0
        self._store_bad_devices()
        if any(exclusion.confirm_after_step for exclusion in self.history.exclusions):
            self._apply(policy.after_step(self.history, step), "")

    def on_verified(self, step: int) -> None:
        """Records a passed check, which proves a device wrong that was set aside to see whether that helps."""
        for exclusion in filter(policy.is_on_trial, self.history.exclusions):
            place = exclusion.place
            text = f"The results agree without {place}, so that is the device which computed wrongly."
            self._recorder.note("wrong_result", text, step=step, node=place.node, device=place.device_id)
        self._apply(policy.after_check(self.history), "")
        self._recorder.run.event("verified", step=step)

    def on_straggler(self, info: RankInfo, text: str) -> None:
        """Moves a slow rank to another device, if `recovery.exclude_stragglers` is set and there is a spare."""
        if not self._options.exclude_stragglers:
            return
        place = info.place
        before = self.history.places
        history = policy.after_straggler(self.history, info.rank, place, text, self._can_spare)
        self._apply(history, "the rank is as slow on another")
        if history.places - before:
            self._launcher.change = GroupChange(True, f"{place} is too slow")
        elif history.places == before and policy.straggler_signature(info.rank) not in history.not_hardware:
            self._recorder.warn("warning", f"The run keeps {place}, since it has no other to take.")

    def _check_trial(self, ranks: list[RankInfo]) -> list[RankInfo]:
        """Returns the ranks, unless they are too few to show whether the device on trial was the wrong one."""
        has_second_copy = len(ranks) > self._launcher.config.engine.replica_workers
        if not has_second_copy and (trial := next(filter(policy.is_on_trial, self.history.exclusions), None)):
            raise RunFailed(f"{trial.reason}\nThere is no spare device to settle which one is wrong.")
        return ranks

    def _can_spare(self, places: Collection[Place]) -> bool:
        return not self._has_no_spare and self._launcher.can_do_without(places)

    def _apply(self, history: History, why_readmitted: str) -> None:
        """Adopts a new history, and records each place that it excludes or readmits."""
        before = self.history
        self.history = history
        self._launcher.excluded = history.places
        for exclusion in history.exclusions:
            if exclusion in before.exclusions:
                continue
            place = exclusion.place
            reason = exclusion.reason
            if exclusion.confirm_after_step:
                text = f"Setting {place} aside, to see whether the failure stays there."
                self._recorder.note("suspected", text, node=place.node, device=place.device_id, reason=reason)
            else:
                text = f"The run no longer uses {place}. {reason}"
                self._recorder.warn("excluded", text, node=place.node, device=place.device_id, reason=reason)
                if exclusion.signature != _KNOWN and not exclusion.is_straggler:
                    self._faults_to_store.append(exclusion)
                    self._store_bad_devices()
        for place in before.places:
            if not any(kept.covers(place) for kept in history.places):
                text = f"The run may use {place} again: {why_readmitted}."
                self._recorder.note("readmitted", text, node=place.node, device=place.device_id)

    def _store_bad_devices(self) -> None:
        """Adds confirmed faults to the list of bad devices, once the job's software is known to work."""
        while self._software_works and self._launcher.bad_devices and self._faults_to_store:
            exclusion = self._faults_to_store.pop()
            # If this fails, the next job finds the fault again.
            with suppress(OSError):
                self._launcher.bad_devices.add(exclusion.place, exclusion.reason)
