"""Commits the last checkpoint in place of a driver that was killed, as by `ray job stop` after three seconds."""

import threading
import time
from collections import deque
from collections.abc import Iterable
from functools import partial

from raynpu.checkpoint.index import Index
from raynpu.checkpoint.manifest import Manifest, ShardFile
from raynpu.checkpoint.store import CheckpointStore, checkpoint_folder
from raynpu.data.stamps import Stamps
from raynpu.run.folder import RunFolder, finite
from raynpu.run.lease import Lease
from raynpu.storage import Location
from raynpu.training.messages import Message, ShardIndex, StateCopied, Stepped, Training, Will
from raynpu.training.saved_state import SavedState

# The last save, and the earlier ones that the driver may not have committed.
SAVES_TO_REMEMBER = 3
_ROWS_TO_REMEMBER = 10_000


class Heir:
    """Keeps on rank 0 what is needed to commit the last checkpoints and metrics if the driver dies."""

    def __init__(self) -> None:
        self.will: Will | None = None
        self._lease: Lease | None = None
        self._training: Training | None = None
        self._index: Index = {}
        self._saves: deque[tuple[Index, StateCopied]] = deque(maxlen=SAVES_TO_REMEMBER)
        self._rows: deque[Stepped] = deque(maxlen=_ROWS_TO_REMEMBER)

    def note(self, message: Message) -> None:
        """Remembers a message that the rank sends. It sees them all, since the driver may die before recording any."""
        match message:
            case Training():
                self._training = message
            case ShardIndex():
                self._index = message.index
            case StateCopied(to="storage"):
                self._saves.append((self._index, message.model_copy(deep=True)))
            case Stepped() if message.metrics:
                self._rows.append(message)

    def take_lease(self) -> bool:
        """Takes over the driver's lease, so that the run's next job waits. Returns False if that job has begun."""
        self._lease = _inherit_lease(self.will) if self.will else None
        return not (self._lease and self._lease.lost)

    def commit(self, shards: list[tuple[int, ShardFile]]) -> None:
        """Records what the driver did not, and releases the lease. `shards` are what `Saver.finish` returned."""
        will = self.will
        lease = self._lease
        training = self._training
        if not (will and lease and training):
            return
        manifests = []
        for index, copied in self._saves:
            state = SavedState(will.tag, training.layout, index, copied)
            if len(files := [file for step, file in shards if step == state.step]) == state.ranks:
                manifests.append(state.manifest(files, will.manifest_facts))
        _settle(will, lease, manifests, self._rows)


def commit_snapshot(will: Will, fits: list[threading.Thread]) -> None:
    """Commits the snapshot that the nodes were writing to storage when the driver was killed during a restart.

    The coordinator calls this. It first waits for the threads in `fits`, whose workers may be saving too.
    """
    lease = _inherit_lease(will)
    manifest = Manifest.model_validate_json(will.snapshot or "")
    for fit in fits:
        fit.join()
    folder = checkpoint_folder(Location.parse(will.run), manifest.step)
    sizes = {(file.name, file.size) for file in manifest.files}
    # The coordinator's process ends at recovery.stop_timeout_s.
    while not lease.lost and not lease.retry_during_outage(lambda: sizes <= folder.sizes().items()):
        time.sleep(1)
    if not lease.lost:
        _settle(will, lease, [manifest], [])


def _inherit_lease(will: Will) -> Lease:
    lease = Lease(Location.parse(will.run), lambda text: None, will.storage_timeout_s)
    lease.inherit(will.lease)
    return lease


def _settle(will: Will, lease: Lease, manifests: list[Manifest], rows: Iterable[Stepped]) -> None:
    """Writes the records unless the data files have changed, and releases the lease."""
    try:
        stamps = Stamps(())
        stamps.then = will.data_stamps
        stamps.check()
        lease.retry_during_outage(partial(_record, RunFolder(Location.parse(will.run)), lease, manifests, rows))
    finally:
        lease.release()


def _record(run: RunFolder, lease: Lease, manifests: list[Manifest], rows: Iterable[Stepped]) -> None:
    """Appends the metrics and commits the checkpoints that the run folder lacks, and marks the run interrupted."""
    run.hold(lease)
    recorded_at = next((row["time"] for row in run.metrics.backwards()), 0)
    for stepped in rows:
        if stepped.time > recorded_at:
            run.metrics.append({"step": stepped.step, "time": stepped.time, **finite(stepped.metrics)})
    run.flush(ongoing=True)
    store = CheckpointStore(run.location)
    store.scan()
    for manifest in manifests:
        if manifest.step > (store.latest or 0):
            store.commit(manifest)
            run.event("checkpoint_saved", step=manifest.step, path=str(store.folder(manifest.step)))
    result = run.read("result.json")
    if result.get("status") in ("running", "interrupted"):
        run.write("result.json", result | {"status": "interrupted", "step": store.latest or 0})
    run.flush()
