"""Starts attempts until the run has finished, and decides what each bad ending calls for."""

from __future__ import annotations

import copy
import shlex
import uuid
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from raynpu import rules
from raynpu.checkpoint.store import CheckpointStore
from raynpu.cluster.attempt import Attempt, Failure
from raynpu.cluster.fleet import Fleet
from raynpu.distributed.seat import Seat
from raynpu.driver.committer import Committer
from raynpu.driver.plan import Plan
from raynpu.driver.recorder import Recorder
from raynpu.driver.rollback import Start, choose_start, record_rollback
from raynpu.driver.source import Source
from raynpu.errors import InputError, Interrupted, RunFailed
from raynpu.tracking.lease import Lease
from raynpu.training.job import Job, TrainArguments
from raynpu.training.link import Message


class Supervisor:
    def __init__(
        self,
        plan: Plan,
        fleet: Fleet,
        store: CheckpointStore,
        recorder: Recorder,
        lease: Lease,
        initial_weights: Source | None,
    ) -> None:
        self._plan, self._fleet, self._store, self._recorder, self._lease = plan, fleet, store, recorder, lease
        self._initial_weights, self._recovery = initial_weights, plan.config.recovery
        self._committer = Committer(store, plan, recorder, lease)
        self._start, self._tag = Start([], [], []), ""
        # The step of a spike that the run has yet to go back from.
        self._spike: int | None = None
        self._failures: list[Failure] = []
        self._rollbacks, self._has_trained, self._sound = 0, False, True
        self._seats: list[Seat] = []
        self._unannounced: list[Message] = []
        self._resumed: Message | None = None

    def run(self, interrupted: Callable[[], bool]) -> None:
        """Returns when the run's last checkpoint is committed."""
        try:
            while not self._attempt(interrupted):
                pass
        except OSError:
            self._end_if_hopeless()
            raise
        finally:
            self._committer.close()

    def _attempt(self, interrupted: Callable[[], bool]) -> bool:
        recorder = self._recorder
        self._seats = self._fleet.await_seats(lambda text: recorder.note("waiting", text), interrupted)
        if not self._has_trained:
            self._plan.check_workers(len(self._seats))
        self._lease.outlast(self._choose_start)
        attempt, self._resumed = Attempt(self._fleet, self._seats, self._job()), None
        self._unannounced.clear()

        def should_stop() -> bool:
            if self._lease.verdict or self._committer.verdict:
                attempt.abandon()
            if interrupted() and recorder.is_open and recorder.result["status"] == "running":
                recorder.console.say(
                    "Stopping at the end of this step, with a checkpoint. Interrupt again to quit now."
                )
                # The job may be killed before the save ends.
                recorder.set_status("interrupted")
            return interrupted()

        try:
            attempt.run(self._on_message, should_stop)
        except OSError:
            attempt.abandon()
            raise
        was_away = self._lease.is_away
        self._committer.settle()
        self._end_if_hopeless()
        if attempt.failure and was_away and self._fleet.restarts and not interrupted():
            # The ranks could not read either, which is no fault of theirs.
            return False
        if attempt.failure:
            self._on_failure(attempt.failure, interrupted())
            return False
        ending = attempt.outcomes.get(0, {"outcome": "not started"})
        if ending["outcome"] == "spike":
            self._on_spike(ending["step"])
        if ending["outcome"] in ("spike", "damaged"):
            return False
        return self._on_orderly_end(ending, interrupted())

    def _end_if_hopeless(self) -> None:
        if self._lease.verdict:
            raise RunFailed(self._lease.verdict) from None
        if self._committer.verdict:
            raise RunFailed(f"{self._committer.verdict} {self._way_back()}") from None

    def _on_orderly_end(self, ending: Message, interrupted: bool) -> bool:
        step = ending.get("step")
        saved = self._store.latest == step
        if saved and self._sound:
            self._committer.prune()
            self._committer.settle()
        if step is not None and not saved and (interrupted or ending["outcome"] == "finished"):
            raise RunFailed(f"The checkpoint of step {step} could not be saved. {self._way_back()}")
        if ending["outcome"] == "finished":
            return True
        if interrupted or not self._fleet.restarts:
            raise Interrupted(f"Interrupted. {self._way_back()}")
        reason = self._fleet.departure.reason if self._fleet.departure else "a worker was asked to stop"
        self._recorder.note("restarting", f"Restarting the workers: {reason}.", step=step)
        return False

    def _on_failure(self, failure: Failure, interrupted: bool) -> None:
        recorder, limit = self._recorder, self._recovery.max_failures
        if failure.cause == "input" and not self._has_trained:
            raise failure.as_error()
        self._announce()
        place = {"rank": failure.seat.rank, "node": failure.seat.node} if failure.seat else {}
        recorder.run.event("failure", cause=failure.cause, step=failure.step, text=str(failure), **place)
        previous = self._failures[-1] if self._failures else None
        self._failures.append(failure)
        if interrupted:
            raise Interrupted(f"Interrupted, and the workers could not save: {failure}\n{self._way_back()}")
        if failure.repeats or not self._fleet.restarts:
            raise failure.as_error()
        if (
            previous
            and failure.cause in ("error", "memory")
            and (previous.text, previous.step) == (failure.text, failure.step)
        ):
            raise RunFailed(f"{failure}\nIt failed in the same way after a restart, so it is not tried again.")
        if limit is not None and len(self._failures) > limit:
            raise RunFailed(f"{failure}\nThat is more failures than recovery.max_failures={limit}. {self._way_back()}")
        recorder.console.warn(str(failure))
        count = f"{len(self._failures)}" + (f" of {limit}" if limit is not None else "")
        recorder.note("restarting", f"Restarting the workers (restart {count}).", step=failure.step)

    def _on_spike(self, step: int) -> None:
        limit = self._recovery.spike_guard.max_rollbacks
        self._spike, self._rollbacks = step, self._rollbacks + 1
        if self._rollbacks > limit:
            raise RunFailed(f"The loss spiked at step {step}, after recovery.spike_guard.max_rollbacks={limit}.")

    def _choose_start(self) -> None:
        # A scan of a storage that is away would find every checkpoint missing, so it is kept only if it was there.
        store, earlier = self._store, copy.deepcopy(self._store.held)
        store.scan()
        if self._lease.is_away:
            store.held = earlier
            return
        try:
            self._plan.stamps.check()
        except InputError as error:
            raise RunFailed(f"{error} {self._way_back()}") from None
        self._start = choose_start(store.held, self._recorder, self._spike, self._recovery.spike_guard.skip)
        rules.check_start(store.held, self._start.checkpoints, str(self._recorder.run.location))

    def _job(self) -> Job:
        plan, self._tag = self._plan, uuid.uuid4().hex[:8]
        arguments = TrainArguments(
            steps=plan.steps,
            fingerprint=plan.fingerprint,
            data_keys=plan.task._data_keys(),
            lease=self._lease.token,
            tag=self._tag,
            checkpoints=self._start.checkpoints,
            skipped_steps=self._start.skipped_steps,
            init_from=self._initial_weights.for_workers if self._initial_weights else None,
            deepspeed_tuning=plan.deepspeed.tuning() if plan.deepspeed else {},
            sample_tokens=plan.cost.tokens,
            sample_flops=plan.cost.flops,
        )
        return Job("raynpu.training.session:train", plan.config.plain(), asdict(arguments), plan.task_code)

    def _on_message(self, message: dict[str, Any]) -> None:
        recorder, seat = self._recorder, self._seats[message["rank"]]
        match message["kind"]:
            case "started":
                self._unannounced.append(message)
                if recorder.is_open:
                    self._announce()
            case "damaged":
                self._store.mark_damaged(message["step"], message["reason"])
            case "resumed":
                self._resumed = message
            case "training":
                self._announce()
                recorder.goodput.begin_training(is_restart=self._has_trained)
                self._has_trained = True
                if self._spike is not None:
                    self._lease.outlast(lambda: record_rollback(self._start, recorder))
                    self._spike = None
                self._committer.begin(message["layout"], self._tag, self._start.struck)
                self._lease.outlast(lambda: recorder.starts_at(message["step"]))
                if self._resumed:
                    recorder.resumed(self._resumed, message["layout"])
            case "progress":
                recorder.progress(message)
                self._sound = message["sound"]
                if self._sound:
                    self._committer.note_sound_step(message["step"])
            case "snapshot":
                recorder.run.event("snapshot_taken", step=message["step"], held_s=message["held_s"])
            case "shard":
                self._committer.add(message, len(self._seats))
            case "straggler":
                text = f"Worker {seat} is a straggler: its own work takes {message['ratio']:.1f} times the others'."
                recorder.warn("straggler", text, rank=seat.rank, node=seat.node, ratio=message["ratio"])
            case "telemetry":
                recorder.telemetry(seat, message["readings"])
            case "artifact":
                recorder.run.event("artifact", path=message["path"])
            case "warning":
                recorder.warn("warning", message["text"])

    def _announce(self) -> None:
        """The records open only once the ranks have built their engines, which can still refuse the config."""
        if not self._recorder.is_open:
            self._lease.outlast(self._recorder.open)
        while self._unannounced:
            message = self._unannounced.pop(0)
            self._recorder.worker_started(self._seats[message["rank"]], message)

    def _way_back(self) -> str:
        step, name = self._store.latest, self._plan.config.run.name
        return (
            "There is no checkpoint yet."
            if step is None
            else f"Run it with {shlex.quote(f'run.name={name}')} to resume from step {step}."
        )
