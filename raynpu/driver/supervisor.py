"""Starts attempts until the run has finished, and acts on how each ends. An attempt is one start of the ranks."""

from __future__ import annotations

import copy
import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from raynpu import rules
from raynpu.checkpoint.store import CheckpointStore
from raynpu.distributed.rank_info import RankInfo
from raynpu.driver.committer import Committer
from raynpu.driver.plan import Plan
from raynpu.driver.record_thread import RecordThread
from raynpu.driver.recorder import Recorder
from raynpu.driver.recovery import failure_report
from raynpu.driver.recovery.actions import Recovery
from raynpu.driver.recovery.attempt import Attempt
from raynpu.driver.recovery.failure import Failure
from raynpu.driver.recovery.memory import MemoryRecovery
from raynpu.driver.recovery.policy import FailedAttempt
from raynpu.driver.recovery.rollback import Start, choose_start, record_rollback
from raynpu.driver.recovery.wrong_results import WrongResults
from raynpu.driver.reports import Reports
from raynpu.driver.snapshots import Snapshots
from raynpu.driver.training_job import training_job
from raynpu.errors import InputError, Interrupted, RaynpuError, RunFailed
from raynpu.launch.launcher import Launcher, NoWorkers
from raynpu.run.lease import Lease
from raynpu.run.status import FAILURE_REPORT
from raynpu.sources.source import Source
from raynpu.training import messages
from raynpu.training.job import Job

_BUSY_PAUSE_S = 2


class Supervisor:
    """Restarts the ranks after failures, loss spikes and resizes, each time from the newest good state."""

    def __init__(
        self,
        plan: Plan,
        launcher: Launcher,
        store: CheckpointStore,
        recorder: Recorder,
        lease: Lease,
        initial_weights: Source | None,
    ) -> None:
        self._plan = plan
        self._launcher = launcher
        self._store = store
        self._recorder = recorder
        self._lease = lease
        self._initial_weights = initial_weights
        self._options = plan.config.recovery
        self._committer = Committer(store, plan, recorder, lease, launcher)
        self._snapshots = Snapshots(launcher, store, self._committer, recorder.run.location.address, lease.token)
        self._recovery = Recovery(launcher, recorder)
        self._memory = MemoryRecovery(plan, launcher, recorder)
        self._wrong_results = WrongResults(plan, store, self._committer, self._snapshots, recorder)
        self._start = Start([], [], [])
        self._reports = self._new_reports([])
        # The step of a loss spike whose rollback is still to come.
        self._spike: int | None = None
        self._rollbacks = 0
        self._has_trained = False
        self._failed: Attempt | None = None
        # The ranks whose collectives have passed their check, and have given no cause for doubt since.
        self._checked: list[RankInfo] = []
        self._pair_checks = 0
        self._scores_first_weights = initial_weights is not None
        self._trainable_from: tuple[int, dict[str, int]] | None = None
        # When other ranks may last have held the devices.
        self._devices_used_at: float | None = None

    def run(self, interrupted: Callable[[], bool]) -> None:
        """Runs attempts until the run's last checkpoint is committed. Raises if the job fails or is interrupted."""
        try:
            self._recovery.avoid_known_bad()
            while not self._attempt(interrupted):
                pass
        except OSError:
            self._raise_fatal_error()
            raise
        except RunFailed as error:
            raise RunFailed(f"{error}{self._write_report(error)}") from None
        finally:
            self._committer.close()
            self._launcher.dismiss()

    def _attempt(self, interrupted: Callable[[], bool]) -> bool:
        """Runs one attempt, and returns whether the run has finished."""
        recorder = self._recorder
        ranks = self._await_ranks(interrupted)
        if not self._has_trained:
            self._plan.check_workers(len(ranks))
        self._lease.retry_during_outage(self._choose_start)
        self._reports = self._new_reports(ranks)
        self._failed = None
        attempt = Attempt(self._launcher, ranks, self._job())
        self._devices_used_at = self._devices_used_at or time.monotonic()
        devices_may_be_busy = time.monotonic() - self._devices_used_at < self._options.device_timeout_s

        self._supervise(attempt, interrupted)
        self._scores_first_weights &= not self._reports.is_past_first_score
        was_unreachable = self._lease.is_unreachable
        failure = attempt.failure
        self._committer.settle()
        self._raise_fatal_error()
        if failure and was_unreachable and self._launcher.restarts and not (interrupted() or failure.is_wrong_result):
            # The ranks could not read either, which is no fault of theirs.
            return False
        if failure:
            self._failed = attempt
            self._on_failure(failure, devices_may_be_busy, interrupted())
            return False
        self._devices_used_at = time.monotonic()
        ending = attempt.outcomes.get(0, {"outcome": "not started"})
        if ending["outcome"] == "spike":
            self._on_spike(ending["step"])
        if ending["outcome"] == "rebuild":
            self._trainable_from = ending["step"], ending["trainable_since"]
            recorder.console.say("A callback has changed which parameters train, so ZeRO partitions them anew.")
        if ending["outcome"] == "kernel":
            assert self._reports.verdict is not None
            self._wrong_results.switch_kernels_off(self._reports.verdict)
        if ending["outcome"] in ("spike", "damaged", "rebuild", "kernel"):
            return False
        return self._on_orderly_end(ending, interrupted())

    def _new_reports(self, ranks: list[RankInfo]) -> Reports:
        takers = self._recorder, self._lease, self._store, self._committer, self._snapshots, self._recovery
        return Reports(ranks, self._launcher, *takers, self._on_training)

    def _supervise(self, attempt: Attempt, interrupted: Callable[[], bool]) -> None:
        """Runs the attempt, and hands its messages to the thread that writes the records.

        This thread touches no file meanwhile, so it notices a hang or a stop even while the storage stalls.
        """

        def keep_records() -> None:
            self._keep_records(interrupted())

        def should_stop() -> bool:
            # This is called while the ranks are silent too, as in a hang.
            records.submit_unless_pending(keep_records)
            if self._lease.fatal_error or self._committer.fatal_error:
                attempt.abandon()
            return interrupted()

        with RecordThread() as records:
            attempt.run(partial(records.submit, self._reports.take), should_stop)
            if not records.flush():
                news = f"{attempt.failure}\n" if attempt.failure else ""
                self._recorder.console.warn(f"{news}The workers have ended, and the job waits for its storage.")

    def _keep_records(self, interrupted: bool) -> None:
        """Does the periodic writes: the result, a remote folder's upload, and the status after an interrupt."""
        recorder = self._recorder
        if self._has_trained:
            recorder.write_result_if_due()
        if self._reports.reached:
            self._committer.publish_records()
        if interrupted and recorder.is_open and recorder.result["status"] == "running":
            recorder.console.say("Stopping at the end of this step, with a checkpoint. Interrupt again to quit now.")
            # The job may be killed before the save ends.
            recorder.set_status("interrupted")

    def _await_ranks(self, interrupted: Callable[[], bool]) -> list[RankInfo]:
        def should_stop() -> bool:
            self._snapshots.commit_if_stored()
            return interrupted()

        try:
            return self._recovery.await_ranks(should_stop)
        except (NoWorkers, Interrupted) as error:
            if not self._has_trained:
                raise
            raise type(error)(f"{error} {self._save_for_resume()}") from None

    def _raise_fatal_error(self) -> None:
        if self._lease.fatal_error:
            raise RunFailed(self._lease.fatal_error) from None
        if self._committer.fatal_error:
            raise RunFailed(f"{self._committer.fatal_error} {self._how_to_resume()}") from None

    def _on_orderly_end(self, ending: dict[str, Any], interrupted: bool) -> bool:
        """Handles an attempt that ended without a failure. Returns whether the run has finished."""
        step = ending.get("step")
        self._snapshots.await_stored()
        saved = self._store.latest == step
        if saved and self._reports.gradient_is_finite:
            self._committer.prune()
            self._committer.settle()
        if step is not None and not saved and (interrupted or ending["outcome"] == "finished"):
            raise RunFailed(f"The checkpoint of step {step} could not be saved. {self._how_to_resume()}")
        if ending["outcome"] == "finished":
            if step != self._plan.steps:
                self._recorder.note("stopped_by_callback", f"A callback has ended the run at step {step}.", step=step)
            self._recovery.on_finished()
            return True
        if interrupted or not self._launcher.restarts:
            raise Interrupted(f"Interrupted. {self._save_for_resume()}")
        reason = self._launcher.change.reason if self._launcher.change else "a worker was asked to stop"
        self._recorder.note("restarting", f"Restarting the workers: {reason}.", step=step)
        return False

    def _on_failure(self, failure: Failure, devices_may_be_busy: bool, interrupted: bool) -> None:
        """Acts on the recovery policy's decision. Returns if there is to be another attempt, and raises otherwise."""
        recorder = self._recorder
        reported = self._reports
        if failure.cause == "input" and not self._has_trained:
            raise failure.as_error()
        self._reports.announce()
        if reported.training:
            # A rank that was killed may not have reported its last steps.
            recorder.note_reached(failure.step - 1)
        began_at = reported.training.step if reported.training else None
        went_back_to = self._wrong_results.go_back(failure, self._open_initial_weights)
        if went_back_to is not None:
            self._trainable_from = None
        failed = FailedAttempt(failure, began_at, reported.reached, devices_may_be_busy, went_back_to)
        decision = self._recovery.on_failure(failed, len(reported.ranks))
        if decision.action == "wait" and self._launcher.restarts and not interrupted:
            recorder.note("waiting", f"A process that has ended still holds a device. {failure.headline}")
            time.sleep(_BUSY_PAUSE_S)
            return
        self._devices_used_at = time.monotonic()
        dead_end = None
        if failure.short_of_memory_in and not interrupted:
            dead_end = self._memory.recover(failure, reported.ranks)
            if dead_end is None:
                self._snapshots.find_and_store_newest(drop_others=False)
                return
        place = {"rank": failure.rank.rank, "node": failure.rank.node} if failure.rank else {}
        recorder.run.event("failure", cause=failure.cause, step=failure.step, text=str(failure), **place)
        if interrupted:
            how_to_resume = self._save_for_resume()
            raise Interrupted(f"Interrupted, and the workers could not save: {failure}\n{how_to_resume}")
        if dead_end:
            raise RunFailed(f"{failure}\n{dead_end}\n{self._save_for_resume()}")
        if not self._launcher.restarts:
            raise failure.as_error() if went_back_to is None else RunFailed(f"{failure}\n{self._how_to_resume()}")
        if decision.action == "stop":
            self._recovery.apply_decision(decision)
            how_to_resume = self._save_for_resume()
            raise (
                RunFailed(f"{failure}\n{decision.explanation} {how_to_resume}")
                if decision.explanation
                else failure.as_error()
            )
        recorder.console.warn(str(failure))
        self._recovery.apply_decision(decision)
        recorder.note("restarting", f"Restarting the workers ({decision.explanation}).", step=failure.step)
        if not failure.from_outside:
            self._checked = []
        # The wait for workers may be long, and storage is written meanwhile.
        self._snapshots.find_and_store_newest(drop_others=False)

    def _open_initial_weights(self) -> None:
        """Opens `train.init_from`, which a job that began from a checkpoint has had no need of."""
        self._initial_weights = self._initial_weights or self._plan.initial_weights()

    def _on_spike(self, step: int) -> None:
        limit = self._options.spike_guard.max_rollbacks
        self._snapshots.forget()
        self._snapshots.await_stored()
        self._spike = step
        self._rollbacks = self._rollbacks + 1
        self._trainable_from = None
        if self._rollbacks > limit:
            raise RunFailed(f"The loss spiked at step {step}, after recovery.spike_guard.max_rollbacks={limit}.")

    def _choose_start(self) -> None:
        """Chooses the checkpoints and the snapshot that the next attempt may resume from."""
        self._committer.settle()
        # A scan of unreachable storage finds every checkpoint missing, so its result is then discarded.
        store = self._store
        earlier = copy.deepcopy(self._store.held)
        store.scan()
        if self._lease.is_unreachable:
            store.held = earlier
            return
        try:
            self._plan.stamps.check()
        except InputError as error:
            raise RunFailed(f"{error} {self._how_to_resume()}") from None
        self._start = choose_start(store.held, self._recorder, self._spike, self._options.spike_guard.skip)
        # The commit of a snapshot may change the store from here on.
        held = copy.deepcopy(store.held)
        self._snapshots.find_and_store_newest()
        if self._snapshots.step is None:
            rules.check_start(held, self._start.checkpoints, str(self._recorder.run.location))

    def _job(self) -> Job:
        plan = self._plan
        ranks = self._reports.ranks
        pair_check = None
        if len(ranks) > 1 and ranks[0].device != "cpu" and ranks != self._checked:
            pair_check = self._pair_checks
            self._pair_checks = self._pair_checks + 1
        return training_job(
            plan,
            self._recorder,
            self._initial_weights,
            lease=self._lease.token,
            tag=self._reports.tag,
            checkpoints=self._start.checkpoints,
            skipped_steps=self._start.skipped_steps,
            scores_first_weights=self._scores_first_weights,
            pair_check=pair_check,
            snapshots=self._snapshots.plan(ranks),
            trainable_from=self._trainable_from,
            save_at=self._memory.save_at,
        )

    def _on_training(self, training: messages.Training) -> None:
        """Records the start of training, once the ranks have loaded their state."""
        recorder = self._recorder
        recorder.announce_training(training.trainable)
        if training.checks and not self._has_trained:
            recorder.console.say(training.checks)
        recorder.goodput.begin_training(is_restart=self._has_trained)
        self._has_trained = True
        self._checked = self._reports.ranks
        if self._spike is not None:
            self._lease.retry_during_outage(lambda: record_rollback(self._start, recorder))
            self._spike = None
        self._committer.begin(self._start.invalidated)
        self._lease.retry_during_outage(lambda: recorder.note_start(training.step))
        if self._reports.resumed:
            recorder.resumed(self._reports.resumed, training.layout)
        self._wrong_results.on_training()
        self._launcher.send_will(self._committer.will(self._reports.tag))

    def _write_report(self, error: RaynpuError) -> str:
        """Writes the failure report, if an attempt failed. Returns the line that points to it, or an empty string."""
        if self._failed is not None and not self._lease.fatal_error:
            file = self._recorder.run.location / FAILURE_REPORT
            with suppress(OSError):
                text = failure_report.render(str(file.parent), str(error), self._failed, self._recovery.history)
                file.write([text.encode(errors="backslashreplace")])
                return f"\nEach rank's stack is in {file}"
        return ""

    def _save_for_resume(self) -> str:
        """Stores the newest snapshot, and returns the sentence that says how to resume."""
        self._snapshots.store_newest()
        return self._how_to_resume()

    def _how_to_resume(self) -> str:
        step = self._store.latest
        name = self._plan.config.run.name
        return (
            "There is no checkpoint yet."
            if step is None
            else f"Run it with {shlex.quote(f'run.name={name}')} to resume from step {step}."
        )
