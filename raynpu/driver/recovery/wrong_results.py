"""Undoes what a wrong device has computed, and switches off a fused operator that a verdict has blamed."""

import json
from collections.abc import Callable
from contextlib import suppress

from raynpu import rules
from raynpu.checkpoint import reference
from raynpu.checkpoint.store import STEPS_IN_DOUBT, CheckpointStore
from raynpu.distributed.rank_info import Place
from raynpu.driver.committer import Committer
from raynpu.driver.plan import Plan
from raynpu.driver.recorder import Recorder
from raynpu.driver.recovery.failure import Failure
from raynpu.driver.snapshots import Snapshots
from raynpu.errors import RunFailed
from raynpu.training.messages import Verdict


class WrongResults:
    """Acts between two attempts on what the ranks' checks have found. `policy` decides which device to exclude."""

    def __init__(
        self, plan: Plan, store: CheckpointStore, committer: Committer, snapshots: Snapshots, recorder: Recorder
    ) -> None:
        self._plan = plan
        self._store = store
        self._committer = committer
        self._snapshots = snapshots
        self._recorder = recorder
        self._is_back_at_the_start = False

    def go_back(self, failure: Failure, prepare_start: Callable[[], None]) -> int | None:
        """Drops all state that the failure puts in doubt. Returns the step that is left, or None if none was dropped.

        `prepare_start` is called, before anything is deleted, if the run must begin again at step 0.
        """
        recorder = self._recorder
        if failure.rank is None or not self._puts_steps_in_doubt(failure):
            return None
        if failure.cause == "device":
            place = {"node": failure.rank.node, "device": failure.rank.device_id}
            recorder.run.event(
                "wrong_result", text=failure.headline, step=failure.step or recorder.result["step"], **place
            )
        if not self._plan.config.recovery.checks_devices(failure.rank.device):
            recorder.warn("warning", "Without recovery.verify_every, nothing shows which earlier steps are wrong too.")
            return None
        self._snapshots.forget()
        self._snapshots.await_stored()
        held = self._store.held
        step = 0 if held.latest is None else rules.last_trusted(held, held.latest)
        # Should this job not get to delete the later checkpoints, the event keeps the next one from resuming them.
        recorder.run.event(STEPS_IN_DOUBT, step=step or 0)
        with suppress(OSError):
            recorder.run.flush(ongoing=True)
        self._forget_reference_values()
        if step is None:
            raise RunFailed(
                f"{failure}\nThe last checkpoint that was checked is damaged or gone, and later ones may be wrong. "
                "Restore it, or choose a new run.name."
            )
        self._is_back_at_the_start = step == 0
        if step == 0:
            prepare_start()
        self._committer.delete_after(step)
        recorder.note_undone(step)
        last_good = f"The last good checkpoint is {self._store.folder(step)}" if step else "No step has been checked"
        recorder.warn("warning", f"A device has computed wrongly. {last_good}, so the run goes back to step {step}.")
        return step

    def on_training(self) -> None:
        """Records a resume from step 0, which the ranks do not report since they have loaded no checkpoint."""
        if self._is_back_at_the_start:
            self._recorder.note("resumed", "Resumed from step 0.", step=0, source="start", same_layout=True, changed={})
        self._is_back_at_the_start = False

    def switch_kernels_off(self, verdict: Verdict) -> None:
        """Switches off the fused operators that the verdict blames, or else the compiler, for later jobs too."""
        disabled = [*self._plan.config.engine.disabled_kernels, *verdict.kernels]
        key, value = ("engine.disabled_kernels", disabled) if verdict.kernels else ("engine.compile", False)
        self._recorder.change_settings({key: value})
        self._snapshots.find_and_store_newest(drop_others=False)
        text = f"Restarting the workers with {key}={json.dumps(value)}, to take the step again."
        self._recorder.note("restarting", text, step=verdict.step, cause="kernel")

    def _forget_reference_values(self) -> None:
        """Deletes what a task's reference model has computed, unless the devices have passed a check since."""
        run = self._recorder.run
        # The ranks compute those values as they start.
        if self._plan.reference and list(run.events_named("worker_started", "verified"))[-1]["event"] != "verified":
            folder = run.location / reference.FOLDER
            for name in folder.sizes():
                if name.endswith(reference.TABLE_SUFFIX):
                    (folder / name).delete()

    def _puts_steps_in_doubt(self, failure: Failure) -> bool:
        """Returns whether the failure shows that a device has computed wrongly which has taken steps of this run."""
        if not failure.is_wrong_result or failure.step:
            return failure.is_wrong_result
        # This check came before training, and one that most devices fail says more about the software than about them.
        started = self._recorder.run.events_named("worker_started")
        trained = {Place(event["node"], event.get("device_id")) for event in started}
        return failure.cause == "device" and bool(failure.suspects & trained)
