"""The driver's side of snapshots: finding the newest whole one, storing it after a failure, and dropping the rest."""

from __future__ import annotations

import math
import time
from collections import defaultdict, deque
from dataclasses import dataclass

from raynpu.checkpoint.manifest import ShardFile
from raynpu.checkpoint.store import CheckpointStore, shard_name
from raynpu.cluster.launcher import Launcher
from raynpu.distributed.rank_info import RankInfo
from raynpu.driver.committer import Committer, SavedState
from raynpu.snapshots.plan import SnapshotPlan, SnapshotToResume
from raynpu.snapshots.segments import Segment
from raynpu.snapshots.transfer import SnapshotHost
from raynpu.training import messages

_REPLY_TIMEOUT_S = 10


@dataclass(frozen=True)
class Snapshot:
    state: SavedState
    # For each rank: its segment, and the nodes that hold it.
    segments: list[tuple[Segment, list[str]]]

    @property
    def files(self) -> list[ShardFile]:
        return [
            ShardFile(name=shard_name(segment.rank, segment.tag), size=segment.size, xxh3_64=segment.checksum)
            for segment, _ in self.segments
        ]


@dataclass
class _PendingWrite:
    snapshot: Snapshot
    awaited: dict[str, SnapshotHost]
    error: str | None = None


class Snapshots:
    def __init__(self, launcher: Launcher, store: CheckpointStore, committer: Committer, run: str, lease: str) -> None:
        self._launcher, self._store, self._committer, self._run, self._lease = launcher, store, committer, run, lease
        self._options = launcher.config.recovery
        self._is_on = launcher.restarts and bool(self._options.snapshot_every)
        # The nodes hold at most the last two of an attempt, and one more may have been reported to the driver.
        self._taken: deque[SavedState] = deque(maxlen=3)
        # What the attempt resumes from, for as long as nothing newer is safe.
        self._resume_from: Snapshot | None = None
        self._storing: _PendingWrite | None = None
        # The last one that was written whole, whose commit may still be under way.
        self._stored: SavedState | None = None
        self._kept_saves: set[int] = set()
        self._request = 0
        self._answers: dict[str, list[Segment]] = {}
        self._old_dropped = True
        launcher.on_node_message = self._on_node_message

    @property
    def step(self) -> int | None:
        """Of the snapshot that `find_and_store_newest` has found."""
        return self._resume_from.state.step if self._resume_from else None

    def note(self, state: SavedState) -> None:
        self._taken.append(state)

    def note_kept_save(self, step: int) -> None:
        self._kept_saves.add(step)

    def find_and_store_newest(self, drop_others: bool = True) -> None:
        """While no rank runs: find the newest whole snapshot that no checkpoint outdates, and begin to store it.

        The others are worth keeping while a node that holds a newer one may still come back.
        """
        self._note_lost_nodes()
        states = list(self._taken)
        if self._resume_from:
            states.insert(0, self._resume_from.state)
        # One that has been stored meanwhile is still quicker to read from memory.
        latest = self._store.latest or 0
        # A pinned or best checkpoint that was cut short must be saved again, so the run goes on from before it.
        self._kept_saves = {step for step in self._kept_saves if step > latest}
        states = [state for state in states if latest <= state.step < min(self._kept_saves, default=math.inf)]
        held = self._list_segments() if states else {}
        newest = None
        for state in reversed(states):
            newest = _complete_snapshot(state, held)
            if newest:
                break
        if newest and newest.state.step > latest and not self._storing and newest.state is not self._stored:
            self._begin_storing(newest)
        if drop_others and self._is_on:
            self._taken.clear()
            self._resume_from, self._old_dropped = newest, False
            self._launcher.send(messages.KeepSegments(tag=newest.state.tag if newest else None, step=self.step))

    def plan(self, ranks: list[RankInfo]) -> SnapshotPlan | None:
        if not self._is_on:
            return None
        resume = None
        if self._resume_from:
            manifest = self._committer.manifest(self._resume_from.state, self._resume_from.files)
            resume = SnapshotToResume(manifest.model_dump_json(), self._resume_from.segments)
        return SnapshotPlan(dict(self._launcher.holders), self._launcher.partners(ranks), resume)

    def drop_superseded(self, tag: str) -> None:
        """While the attempt of that tag trains: drop what it resumed from, once that is no longer needed."""
        self._note_lost_nodes()
        is_superseded = len(self._taken) > 1 or (self._store.latest or 0) >= (self.step or 0)
        if not self._old_dropped and not self._storing and is_superseded:
            self._resume_from, self._old_dropped = None, True
            if self._is_on:
                self._launcher.send(messages.KeepSegments(tag=tag))
                self._launcher.release_idle_nodes()

    def forget(self) -> None:
        """Resume from none of the snapshots so far, as after a loss spike."""
        self._resume_from = None
        self._taken.clear()
        self._kept_saves.clear()

    def await_stored(self) -> None:
        deadline = time.monotonic() + self._options.stop_timeout_s
        while self._storing and time.monotonic() < deadline:
            self._launcher.poll(0.1)
            self._note_lost_nodes()
        self._storing = None
        self._committer.settle()

    def store_newest(self) -> None:
        """For a job that is about to end."""
        self.await_stored()
        self.find_and_store_newest()
        self.await_stored()

    def _list_segments(self) -> dict[str, list[Segment]]:
        self._request, self._answers = self._request + 1, {}
        self._launcher.send(messages.ListSegments(request=self._request), list(self._launcher.holders))
        asked, deadline = set(self._launcher.holders), time.monotonic() + _REPLY_TIMEOUT_S
        while (asked & self._launcher.holders.keys()) - self._answers.keys() and time.monotonic() < deadline:
            self._launcher.poll(0.1)
        return {node: segments for node, segments in self._answers.items() if node in self._launcher.holders}

    def _begin_storing(self, snapshot: Snapshot) -> None:
        shares: defaultdict[str, list[Segment]] = defaultdict(list)
        for segment, nodes in snapshot.segments:
            shares[min(nodes, key=lambda node: len(shares.get(node, ())))].append(segment)
        self._storing = _PendingWrite(snapshot, {node: self._launcher.holders[node] for node in shares})
        timeout_s = self._options.storage_timeout_s
        for node, segments in shares.items():
            order = messages.StoreSegments(segments=segments, run=self._run, lease=self._lease, timeout_s=timeout_s)
            self._launcher.send(order, [node])

    def _on_node_message(self, message: messages.Message) -> None:
        match message:
            case messages.Segments() if message.request == self._request:
                self._answers[message.node] = message.segments
            case messages.SegmentsStored() if self._storing:
                state = self._storing.snapshot.state
                if (message.tag, message.step) == (state.tag, state.step):
                    self._note_stored(message.node, message.error)

    def _note_lost_nodes(self) -> None:
        if self._storing is None:
            return
        for node, holder in list(self._storing.awaited.items()):
            if self._launcher.holders.get(node) is not holder:
                self._note_stored(node, f"node {node} was lost")

    def _note_stored(self, node: str, error: str | None) -> None:
        storing = self._storing
        assert storing is not None
        storing.awaited.pop(node, None)
        if not storing.error:
            storing.error = error
        if not storing.awaited:
            self._storing = None
            self._stored = None if storing.error else storing.snapshot.state
            self._committer.commit_snapshot(storing.snapshot.state, storing.snapshot.files, storing.error)


def _complete_snapshot(state: SavedState, held: dict[str, list[Segment]]) -> Snapshot | None:
    found: dict[int, tuple[Segment, list[str]]] = {}
    for node, segments in held.items():
        for segment in segments:
            if (segment.tag, segment.step) == (state.tag, state.step):
                found.setdefault(segment.rank, (segment, []))[1].append(node)
    if len(found) != state.ranks:
        return None
    return Snapshot(state, [found[rank] for rank in range(state.ranks)])
