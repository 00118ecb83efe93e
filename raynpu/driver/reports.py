"""Routes the messages of one attempt's ranks to the parts of the driver that handle them."""

import uuid
from collections.abc import Callable

from raynpu.checkpoint.index import Index
from raynpu.checkpoint.store import CheckpointStore
from raynpu.distributed.rank_info import RankInfo
from raynpu.driver.committer import Committer
from raynpu.driver.recorder import Recorder
from raynpu.driver.recovery.actions import Recovery
from raynpu.driver.snapshots import Snapshots
from raynpu.launch.launcher import Launcher
from raynpu.run.lease import Lease
from raynpu.training import messages
from raynpu.training.saved_state import SavedState


class Reports:
    """Dispatches the messages of one attempt, and remembers how far that attempt has come."""

    def __init__(
        self,
        ranks: list[RankInfo],
        launcher: Launcher,
        recorder: Recorder,
        lease: Lease,
        store: CheckpointStore,
        committer: Committer,
        snapshots: Snapshots,
        recovery: Recovery,
        on_training: Callable[[messages.Training], None],
    ) -> None:
        self._launcher = launcher
        self._recorder = recorder
        self._lease = lease
        self._store = store
        self._committer = committer
        self._snapshots = snapshots
        self._recovery = recovery
        self._on_training = on_training
        self._unannounced: list[tuple[RankInfo, messages.Started]] = []
        self._index: Index = {}
        self.ranks = ranks
        self.tag = uuid.uuid4().hex[:8]
        self.resumed: messages.Resumed | None = None
        self.training: messages.Training | None = None
        self.verdict: messages.Verdict | None = None
        self.reached: int | None = None
        self.gradient_is_finite = True
        self.is_past_first_score = False

    def take(self, info: RankInfo, message: messages.Message) -> None:
        recorder = self._recorder
        match message:
            case messages.Started():
                self._unannounced.append((info, message))
                if recorder.is_open:
                    self.announce()
            case messages.Damaged():
                self._store.mark_damaged(message.step, message.reason)
            case messages.SnapshotUnusable():
                self._snapshots.forget()
                recorder.warn("warning", f"The snapshot of step {message.step} is damaged or gone, and is skipped.")
            case messages.Resumed():
                self.resumed = message
            case messages.Training():
                self.announce()
                self.training = message
                self._on_training(message)
            case messages.Stepped():
                self._on_step(message)
            case messages.ShardIndex():
                self._index = message.index
            case messages.StateCopied():
                self._on_state_copied(message)
            case messages.ShardWritten():
                self._committer.add(info.rank, message)
            case messages.Verified():
                self._recovery.on_verified(message.step)
            case messages.Verdict():
                self.verdict = message
                recorder.warn("verdict", **message.model_dump())
            case messages.Slowest():
                if straggler := recorder.slowest(info, message):
                    self._recovery.on_straggler(info, straggler)
            case messages.Telemetry():
                recorder.telemetry(info, message.readings)
                self._launcher.show_readings(info.node, message.readings)
            case messages.Artifact():
                recorder.run.event("artifact", path=message.path)
            case messages.Warned():
                recorder.warn("warning", message.text)

    def _on_step(self, stepped: messages.Stepped) -> None:
        self._recorder.progress(stepped)
        loss = {} if stepped.loss is None else {"train/loss": stepped.loss}
        progress = {"step": stepped.step, "perf/goodput": self._recorder.goodput.share()}
        self._launcher.show_step(stepped.metrics | loss | progress)
        if stepped.step > 0 or any(name.startswith(("val/", "test/")) for name in stepped.metrics):
            self.is_past_first_score = True
        self.reached = stepped.step or None
        self.gradient_is_finite = stepped.gradient_is_finite
        if self.gradient_is_finite:
            self._committer.note_finite_step(stepped.step)
        self._recovery.on_step(stepped.step)
        self._snapshots.drop_superseded(self.tag)

    def _on_state_copied(self, copied: messages.StateCopied) -> None:
        assert self.training is not None
        state = SavedState(self.tag, self.training.layout, self._index, copied)
        if copied.to == "memory":
            self._snapshots.note(state)
            self._recorder.snapshot_in_memory(state.step, copied.held_s)
        else:
            self._recorder.run.event("snapshot_taken", step=state.step, held_s=copied.held_s)
            self._committer.expect(state)
            if copied.is_kept:
                self._snapshots.note_kept_save(state.step)

    def announce(self) -> None:
        """Opens the records if need be, and records the workers that have started.

        The records open only once the ranks have built their engines, which can still refuse the config.
        """
        if not self._recorder.is_open:
            self._lease.retry_during_outage(self._recorder.open)
        started = self._unannounced
        self._unannounced = []
        for info, message in started:
            self._recorder.worker_started(info, message)
