"""Commits a checkpoint once every rank has written its shard, and applies retention.

Only the driver commits, so workers that outlive it can change nothing that a later job relies on.
"""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from raynpu.checkpoint.store import CheckpointStore
from raynpu.driver.plan import Plan
from raynpu.driver.recorder import Recorder
from raynpu.redaction import redact_all
from raynpu.tracking.run_folder import finite
from raynpu.training.link import Message


class Committer:
    def __init__(self, store: CheckpointStore, plan: Plan, recorder: Recorder, may_write: Callable[[], bool]) -> None:
        self._store, self._plan, self._recorder, self._may_write = store, plan, recorder, may_write
        # Storage can be slow, and the driver must go on hearing heartbeats.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="raynpu-commit")
        self._tasks: list[Future[None]] = []
        self._shards: defaultdict[int, dict[int, Message]] = defaultdict(dict)
        self._layout: dict[str, Any] = {}
        self._unproven: int | None = None

    def begin(self, layout: dict[str, Any]) -> None:
        self._layout = layout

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
        self._tasks.append(self._thread.submit(lambda: task(*arguments) if self._may_write() else None))

    def _commit(self, step: int, shards: list[Message], layout: dict[str, Any]) -> None:
        facts, task = shards[0]["facts"], self._plan.task
        metrics = None if facts["metrics"] is None else finite(facts["metrics"])
        try:
            for shard in shards:
                if "error" in shard:
                    raise OSError(f"rank {shard['rank']}: {shard['error']}")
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
        except OSError as error:
            text = f"The checkpoint of step {step} was not saved: {error}. Earlier ones are untouched."
            self._recorder.warn("checkpoint_failed", text, step=step)
            self._try(lambda: self._store.discard_unfinished(step))
            return
        self._recorder.checkpoint_saved(step, self._store.folder(step))
        self._unproven = step

    def _prune(self) -> None:
        def prune() -> None:
            options = self._plan.config.checkpoint
            for step in self._store.prune(options.keep, options.at):
                self._recorder.run.event("checkpoint_deleted", step=step)

        self._try(prune)

    def _try(self, deletion: Callable[[], None]) -> None:
        try:
            deletion()
        except OSError as error:
            self._recorder.warn("warning", f"An old checkpoint could not be deleted: {error}")
