"""The driver's side of snapshots: finding the newest complete one, storing it, and dropping the rest."""

from __future__ import annotations

import math
import time
from collections import defaultdict, deque
from collections.abc import Collection
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from raynpu.checkpoint.manifest import ShardFile
from raynpu.checkpoint.snapshots.segments import Segment, SnapshotPlan, SnapshotToResume
from raynpu.checkpoint.store import CheckpointStore, shard_name
from raynpu.distributed.rank_info import RankInfo
from raynpu.driver.committer import Committer
from raynpu.launch.launcher import Launcher
from raynpu.training.saved_state import SavedState

_REPLY_TIMEOUT_S = 10


@dataclass(frozen=True)
class Snapshot:
    """A snapshot of which every rank's segment is in some node's memory."""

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
    by_node: dict[str, Future[None]]


class Snapshots:
    """Tracks the snapshots in the nodes' memory, and turns the newest into a checkpoint after a failure."""

    def __init__(self, launcher: Launcher, store: CheckpointStore, committer: Committer, run: str, lease: str) -> None:
        self._launcher = launcher
        self._store = store
        self._committer = committer
        self._run = run
        self._lease = lease
        self._options = launcher.config.recovery
        self._is_on = launcher.restarts and bool(self._options.snapshot_every)
        # The nodes hold at most the last two of an attempt, and one more may have been reported to the driver.
        self._taken: deque[SavedState] = deque(maxlen=3)
        # What the attempt resumes from, for as long as nothing newer is safe.
        self._resume_from: Snapshot | None = None
        self._storing: _PendingWrite | None = None
        # The last one that was written, or could not be. Its commit may still be under way.
        self._stored: SavedState | None = None
        self._kept_saves: set[int] = set()
        self._old_dropped = True

    @property
    def step(self) -> int | None:
        """The step of the snapshot that `find_and_store_newest` has found."""
        return self._resume_from.state.step if self._resume_from else None

    def note(self, state: SavedState) -> None:
        self._taken.append(state)

    def note_kept_save(self, step: int) -> None:
        """Notes that a pinned or best checkpoint is being saved at this step."""
        self._kept_saves.add(step)

    def find_and_store_newest(self, drop_others: bool = True) -> None:
        """Finds the newest complete snapshot that no checkpoint outdates, and starts to write it to storage.

        Call this only while no rank runs. Pass `drop_others=False` while a node that holds a newer snapshot may still
        come back.
        """
        self.commit_if_stored()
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
            self._resume_from = newest
            self._old_dropped = False
            dropping = self._ask_all("keep_only", newest.state.tag if newest else None, self.step)
            self._await(dropping.values(), _REPLY_TIMEOUT_S)

    def plan(self, ranks: list[RankInfo]) -> SnapshotPlan | None:
        """Returns where the next attempt keeps its snapshots and which one it resumes from, or None if they are off."""
        if not self._is_on:
            return None
        resume = None
        if self._resume_from:
            manifest = self._resume_from.state.manifest(self._resume_from.files, self._committer.manifest_facts())
            resume = SnapshotToResume(manifest.model_dump_json(), self._resume_from.segments)
        folders = {node: holder.folder for node, holder in self._launcher.holders.items()}
        return SnapshotPlan(folders, self._launcher.partners(ranks), resume)

    def drop_superseded(self, tag: str) -> None:
        """Drops the snapshot that the running attempt, named by `tag`, resumed from, once it is not needed."""
        self.commit_if_stored()
        is_superseded = len(self._taken) > 1 or (self._store.latest or 0) >= (self.step or 0)
        if not self._old_dropped and not self._storing and is_superseded:
            self._resume_from = None
            self._old_dropped = True
            if self._is_on:
                self._ask_all("keep_only", tag, None)
                self._launcher.release_idle_nodes()

    def forget(self) -> None:
        """Forgets all snapshots so far, so that none is resumed from, as after a loss spike."""
        self._resume_from = None
        self._taken.clear()
        self._kept_saves.clear()

    def await_stored(self) -> None:
        if self._storing:
            self._await(self._storing.by_node.values(), self._options.stop_timeout_s)
            self.commit_if_stored()
        self._storing = None
        self._committer.settle()

    def store_newest(self) -> None:
        """Writes the newest snapshot to storage and waits for its commit. A job calls this before it ends."""
        self.await_stored()
        self._stored = None
        self.find_and_store_newest()
        self.await_stored()

    def _ask_all(self, method: str, *arguments: object) -> dict[str, Future[Any]]:
        return {node: holder.ask(method, *arguments) for node, holder in list(self._launcher.holders.items())}

    def _await(self, answers: Collection[Future[Any]], timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while wait(answers, 0.1).not_done and time.monotonic() < deadline:
            self._launcher.poll(0)

    def _list_segments(self) -> dict[str, list[Segment]]:
        answers = self._ask_all("segments")
        self._await(answers.values(), _REPLY_TIMEOUT_S)
        given = {node: answer for node, answer in answers.items() if answer.done() and not answer.exception()}
        return {node: answer.result() for node, answer in given.items() if node in self._launcher.holders}

    def _begin_storing(self, snapshot: Snapshot) -> None:
        """Spreads the writing of the segments evenly over the nodes that hold them."""
        shares: defaultdict[str, list[Segment]] = defaultdict(list)
        for segment, nodes in snapshot.segments:
            shares[min(nodes, key=lambda node: len(shares.get(node, ())))].append(segment)
        holders = self._launcher.holders
        rest = (self._run, self._lease, self._options.storage_timeout_s)
        writes = {node: holders[node].ask("store", segments, *rest) for node, segments in shares.items()}
        self._storing = _PendingWrite(snapshot, writes)
        self._committer.expect_snapshot(snapshot.state, snapshot.files)

    def commit_if_stored(self) -> None:
        """Commits the snapshot that is being stored, if all nodes have finished writing."""
        if self._storing is None or not all(write.done() for write in self._storing.by_node.values()):
            return
        snapshot = self._storing.snapshot
        errors = {node: w.exception() for node, w in self._storing.by_node.items()}
        error = next((f"node {node}: {getattr(e, 'cause', e)}" for node, e in errors.items() if e), None)
        # Other nodes can stand in for one that was lost. A damaged copy or a full disk would only fail again.
        is_final = all(each is None or isinstance(getattr(each, "cause", each), OSError) for each in errors.values())
        self._storing = None
        self._stored = snapshot.state if is_final else None
        self._committer.commit_snapshot(snapshot.state, snapshot.files, error)


def _complete_snapshot(state: SavedState, held: dict[str, list[Segment]]) -> Snapshot | None:
    found: dict[int, tuple[Segment, list[str]]] = {}
    for node, segments in held.items():
        for segment in segments:
            if (segment.tag, segment.step) == (state.tag, state.step):
                found.setdefault(segment.rank, (segment, []))[1].append(node)
    if len(found) != state.ranks:
        return None
    return Snapshot(state, [found[rank] for rank in range(state.ranks)])
