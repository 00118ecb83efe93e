"""Commits a checkpoint once every rank has written its shard, and applies retention.

Only the driver commits, so workers that outlive it can change nothing that a later job relies on.
"""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from raynpu import rules
from raynpu.checkpoint.manifest import DamagedCheckpoint
from raynpu.checkpoint.store import CheckpointStore
from raynpu.driver.plan import Plan
from raynpu.driver.recorder import Recorder
from raynpu.errors import InputError
from raynpu.redaction import redact_all
from raynpu.tracking.lease import Lease
from raynpu.tracking.run_folder import finite
from raynpu.training.link import Message


class Committer:
    def __init__(self, store: CheckpointStore, plan: Plan, recorder: Recorder, lease: Lease) -> None:
        self._store, self._plan, self._recorder, self._lease = store, plan, recorder, lease
        # Storage can be slow, and the driver must go on hearing heartbeats.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="raynpu-commit")
        self._tasks: list[Future[None]] = []
        self._shards: defaultdict[int, dict[int, Message]] = defaultdict(dict)
        self._layout: dict[str, Any] = {}
        self._tag = ""
        self._unproven: int | None = None
        self._failed_saves = 0
        # Why the job must not go on, if it must not.
        self.verdict: str | None = None

    def begin(self, layout: dict[str, Any], tag: str, struck: list[int]) -> None:
        """The ranks have their state, so the checkpoints that a rollback has `struck` out can go."""
        self._layout, self._tag = layout, tag
        self._submit(self._try, self._store.write_pins)
        self._submit(self._try, lambda: self._delete(struck, self._store.withdraw))

    def add(self, shard: Message, ranks: int) -> None:
        step = shard["step"]
        self._shards[step][shard["rank"]] = shard
        if len(self._shards[step]) == ranks:
            shards = self._shards.pop(step)
            self._submit(self._commit, step, [shards[rank] for rank in range(ranks)], self._layout)

    def note_sound_step(self, step: int) -> None:
        """Older checkpoints go only after the newest one's weights have given a finite gradient."""
        if self._unproven is not None and step > self._unproven:
            self.prune()

    def prune(self) -> None:
        self._unproven = None
        self._submit(self._prune)

    def settle(self) -> None:
        """Finish what can be finished of an attempt that has ended."""
        self._shards.clear()
        while self._tasks:
            self._tasks.pop(0).result()

    def close(self) -> None:
        self._thread.shutdown()

    def _submit(self, task: Callable[..., None], *arguments: Any) -> None:
        while self._tasks and self._tasks[0].done():
            self._tasks.pop(0).result()
        self._tasks.append(self._thread.submit(lambda: None if self._lease.verdict else task(*arguments)))

    def _commit(self, step: int, shards: list[Message], layout: dict[str, Any]) -> None:
        facts, task = shards[0]["facts"], self._plan.task
        metrics = None if facts["metrics"] is None else finite(facts["metrics"])

        def commit() -> None:
            self._recorder.run.flush()
            self._store.commit(
                shards,
                step=step,
                progress=facts["progress"],
                metrics=metrics,
                score=task._score(metrics),
                identity=self._plan.identity,
                layout=layout,
                config=redact_all(self._plan.config.plain()),
                versions=self._recorder.versions,
            )

        try:
            for shard in shards:
                if "error" in shard:
                    raise OSError(f"rank {shard['rank']}: {shard['error']}")
            self._lease.outlast(lambda: None)
            self._plan.stamps.check()
            self._lease.outlast(commit)
        except InputError as error:
            self.verdict = str(error)
        except OSError as error:
            self._on_failed_save(step, error)
        else:
            self._recorder.checkpoint_saved(step, self._store.folder(step))
            self._unproven, self._failed_saves = step, 0
            return
        self._try(lambda: self._store.discard(step, self._tag))

    def _on_failed_save(self, step: int, error: OSError) -> None:
        text = f"The checkpoint of step {step} was not saved: {error}. Earlier ones are untouched."
        self._recorder.warn("checkpoint_failed", text, step=step)
        self._failed_saves += 1
        if self._failed_saves >= (limit := self._plan.config.recovery.max_failed_saves):
            self.verdict = (
                f"The checkpoint of step {step} could not be saved ({error}), and that makes "
                f"recovery.max_failed_saves={limit} in a row."
            )

    def _prune(self) -> None:
        config, store = self._plan.config, self._store
        guard = config.recovery.spike_guard

        def prune() -> None:
            store.write_pins()
            steps = rules.expendable(store.held, config.checkpoint.keep, guard.skip if guard.enabled else None)
            self._delete(steps, store.delete)

        self._try(prune)

    def _delete(self, steps: list[int], delete: Callable[[int], None]) -> None:
        for step in steps:
            if step in self._store.held.good:
                # Written first, so that a deletion that is cut short is not taken for damage.
                self._recorder.run.event("checkpoint_deleted", step=step)
            delete(step)

    def _try(self, deletion: Callable[[], None]) -> None:
        try:
            self._lease.outlast(deletion)
        except (OSError, InputError, DamagedCheckpoint) as error:
            if not self._lease.verdict:
                self._recorder.warn("warning", f"An old checkpoint could not be deleted: {error}")
