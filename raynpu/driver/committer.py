"""Commits a checkpoint once every rank has written its shard, and applies retention.

Only the holder of the lease commits, so leftover workers can change nothing that a later job relies on.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from raynpu import rules
from raynpu.checkpoint.manifest import DamagedCheckpoint, ShardFile
from raynpu.checkpoint.store import CheckpointStore
from raynpu.driver.plan import Plan
from raynpu.driver.recorder import Recorder
from raynpu.errors import InputError
from raynpu.launch.launcher import Launcher
from raynpu.redaction import redact_all
from raynpu.run.folder import finite
from raynpu.run.lease import Lease
from raynpu.training.messages import Committed, ShardWritten, Will
from raynpu.training.saved_state import SavedState

# A run folder on a remote store gets its records at least this often, for `raynpu status`.
_PUBLISH_EVERY_S = 30


class Committer:
    """Collects the ranks' reports of a save, and commits and deletes checkpoints in a background thread."""

    def __init__(
        self, store: CheckpointStore, plan: Plan, recorder: Recorder, lease: Lease, launcher: Launcher
    ) -> None:
        self._launcher = launcher
        self._store = store
        self._plan = plan
        self._recorder = recorder
        self._lease = lease
        # Storage can be slow, and the driver must go on hearing heartbeats.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="raynpu-commit")
        self._tasks: list[Future[None]] = []
        self._states: dict[int, SavedState] = {}
        self._shards: defaultdict[int, dict[int, ShardWritten]] = defaultdict(dict)
        # The newest checkpoint's step, until its weights have given a finite gradient.
        self._awaiting_finite_step: int | None = None
        self._failed_saves = 0
        self._published_at = -math.inf
        # Why the job must not go on, if it must not.
        self.fatal_error: str | None = None

    def begin(self, invalidated: list[int]) -> None:
        """Records the pinned steps, and deletes the checkpoints that a rollback has `invalidated`.

        Call this once the ranks have loaded their state.
        """
        self._submit(self._try, self._store.write_pins)
        self._submit(self._try, lambda: self._delete(invalidated, self._store.delete_files))

    def expect(self, state: SavedState) -> None:
        """Registers a save that the ranks have begun. It is committed once all shards are reported."""
        self._states[state.step] = state
        self._commit_if_complete(state.step)

    def add(self, rank: int, shard: ShardWritten) -> None:
        self._shards[shard.step][rank] = shard
        self._commit_if_complete(shard.step)

    def commit_snapshot(self, state: SavedState, files: list[ShardFile], error: str | None) -> None:
        """Commits the files that the nodes wrote from a snapshot, unless a checkpoint is at least as new."""

        def commit() -> None:
            if state.step <= (self._store.latest or 0):
                self._try(lambda: self._store.discard(state.step, state.tag))
            else:
                self._commit(state, files, error)

        self._submit(commit)
        self._submit(self._launcher.send_snapshot_will, None)

    def expect_snapshot(self, state: SavedState, files: list[ShardFile]) -> None:
        """Arranges for a snapshot that the nodes are writing to be committed even if the driver is killed."""
        manifest = state.manifest(files, self.manifest_facts()).model_dump_json()
        # This goes through the thread, so that it follows the revocation of an earlier will.
        self._submit(self._launcher.send_snapshot_will, self.will(state.tag, manifest))

    def will(self, tag: str, snapshot: str | None = None) -> Will:
        """Returns what another process needs to commit the checkpoints of the attempt with this tag."""
        return Will(
            run=self._recorder.run.location.address,
            lease=self._lease.token,
            tag=tag,
            manifest_facts=self.manifest_facts(),
            data_stamps=self._plan.stamps.then,
            storage_timeout_s=self._plan.config.recovery.storage_timeout_s,
            snapshot=snapshot,
        )

    def manifest_facts(self) -> dict[str, Any]:
        """Returns the fields that are the same in all of this job's manifests."""
        plan = self._plan
        return {
            "identity": plan.identity,
            "base": plan.base and plan.base.without_credentials(),
            "config": redact_all(plan.config.plain()),
            "versions": self._recorder.versions,
        }

    def publish_records(self) -> None:
        """Uploads the records of a remote run folder, if that is due."""

        def publish() -> None:
            # The next commit meets the same error, and reports it.
            with suppress(OSError):
                self._recorder.run.flush(ongoing=True)

        if not self._recorder.run.location.is_local and time.monotonic() - self._published_at > _PUBLISH_EVERY_S:
            self._published_at = time.monotonic()
            self._submit(publish)

    def note_finite_step(self, step: int) -> None:
        """Applies retention once the newest checkpoint's weights have given a finite gradient."""
        if self._awaiting_finite_step is not None and step > self._awaiting_finite_step:
            self.prune()

    def delete_after(self, step: int) -> None:
        """Deletes the checkpoints of later steps, and waits for that. Raises OSError if one cannot be deleted."""
        self.settle()
        later = sorted((each for each in self._store.held.good if each > step), reverse=True)
        self._lease.retry_during_outage(lambda: self._delete(later, self._store.delete))

    def prune(self) -> None:
        self._awaiting_finite_step = None
        self._submit(self._prune)

    def settle(self) -> None:
        """Forgets the incomplete saves of an attempt that has ended, and waits for the queued work."""
        self._states.clear()
        self._shards.clear()
        while self._tasks:
            self._tasks.pop(0).result()

    def close(self) -> None:
        self._thread.shutdown()

    def _submit(self, task: Callable[..., None], *arguments: object) -> None:
        while self._tasks and self._tasks[0].done():
            self._tasks.pop(0).result()
        self._tasks.append(self._thread.submit(lambda: None if self._lease.fatal_error else task(*arguments)))

    def _commit_if_complete(self, step: int) -> None:
        if step in self._states and len(self._shards[step]) == self._states[step].ranks:
            shards = sorted(self._shards.pop(step).items(), key=lambda item: item[0])
            error = next((f"rank {rank}: {shard.error}" for rank, shard in shards if shard.file is None), None)
            self._submit(self._commit, self._states.pop(step), [shard.file for _, shard in shards], error)

    def _commit(self, state: SavedState, files: list[ShardFile], write_error: str | None) -> None:
        step = state.step

        def commit() -> None:
            self._recorder.run.flush(ongoing=True)
            self._store.commit(state.manifest(files, self.manifest_facts()))

        try:
            if write_error:
                raise OSError(write_error)
            self._lease.retry_during_outage(lambda: None)
            self._plan.stamps.check()
            self._lease.retry_during_outage(commit)
        except InputError as error:
            self.fatal_error = str(error)
        except OSError as error:
            self._on_failed_save(step, error)
        else:
            self._recorder.checkpoint_saved(step, self._store.folder(step))
            self._awaiting_finite_step = step
            self._failed_saves = 0
            self._launcher.show_checkpoint(Committed(step=step, metrics=finite(state.copied.step_metrics)))
            return
        self._try(lambda: self._store.discard(step, state.tag))

    def _on_failed_save(self, step: int, error: OSError) -> None:
        text = f"The checkpoint of step {step} was not saved: {error}. Earlier ones are untouched."
        self._recorder.warn("checkpoint_failed", text, step=step)
        self._failed_saves += 1
        # Saves that were already under way fail too, after the one that reached the limit.
        if self._failed_saves == (limit := self._plan.config.recovery.max_failed_saves):
            self.fatal_error = (
                f"The checkpoint of step {step} could not be saved ({error}), and that makes "
                f"recovery.max_failed_saves={limit} in a row."
            )

    def _prune(self) -> None:
        config = self._plan.config
        store = self._store
        guard = config.recovery.spike_guard

        def prune() -> None:
            store.write_pins()
            steps = rules.steps_to_delete(store.held, config.checkpoint.keep, guard.skip if guard.enabled else None)
            self._delete(steps, store.delete)

        self._try(prune)

    def _delete(self, steps: list[int], delete: Callable[[int], None]) -> None:
        for step in steps:
            if step in self._store.held.good:
                # Written first, so that a deletion that is cut short is not taken for damage.
                self._recorder.run.event("checkpoint_deleted", step=step)
            delete(step)

    def _try(self, deletion: Callable[[], None]) -> None:
        """Runs a deletion, and only warns if it fails."""
        try:
            self._lease.retry_during_outage(deletion)
        except (OSError, InputError, DamagedCheckpoint) as error:
            if not self._lease.fatal_error:
                self._recorder.warn("warning", f"An old checkpoint could not be deleted: {error}")
