"""Stores snapshots in a node's shared memory. Each job has one folder there, which is locked while the job lives."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import psutil
import xxhash

from raynpu.checkpoint.store import checkpoint_folder, shard_name
from raynpu.run.lease import await_lease
from raynpu.storage import Location

SHARED_MEMORY = Path("/dev/shm")
_FOLDER = re.compile(r"raynpu-[0-9a-f]{32}")
_SEGMENT = re.compile(r"([0-9a-f]+)\.(\d+)\.(\d+)\.(\d+)\.([0-9a-f]{16})")
# A container's memory limit and the usage that the kernel cannot reclaim, under cgroup v2 and v1.
_CGROUPS = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", ("anon", "shmem")),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", ("total_rss", "total_shmem")),
)


class Segment(NamedTuple):
    """One rank's shard of a snapshot. Its file has this name only while it is complete."""

    # The tag of the attempt that wrote it.
    tag: str
    rank: int
    step: int
    size: int
    checksum: str

    @property
    def name(self) -> str:
        return ".".join(map(str, self))

    @classmethod
    def parse(cls, name: str) -> Segment | None:
        match = _SEGMENT.fullmatch(name)
        return cls(match[1], int(match[2]), int(match[3]), int(match[4]), match[5]) if match else None


def _checked_blocks(file: BinaryIO, segment: Segment) -> Iterator[bytes]:
    """Yields the file's bytes. Raises OSError at the end if they do not match the segment's checksum."""
    checksum = xxhash.xxh3_64()
    while block := file.read(1 << 24):
        checksum.update(block)
        yield block
    if checksum.hexdigest() != segment.checksum:
        raise OSError(f"the snapshot of rank {segment.rank} does not match its checksum")


def new_folder_name() -> str:
    return f"raynpu-{uuid.uuid4().hex}"


def clear_abandoned() -> None:
    """Removes the folders that no process has locked, as after SIGKILL of a whole job."""
    for path in SHARED_MEMORY.glob("raynpu-*"):
        if _FOLDER.fullmatch(path.name):
            SegmentFolder(path.name).remove_unless_held()


class SegmentFolder:
    """One job's folder of segments on this node. A segment is written as a draft, and then published by a rename."""

    def __init__(self, name: str) -> None:
        self.path = SHARED_MEMORY / name
        self._lock: int | None = None

    def hold(self) -> None:
        """Creates the folder if need be, and locks it so that other jobs do not clear it."""
        # Without shared memory the ranks go without snapshots, and say why.
        with suppress(OSError):
            self._make()
            if self._lock is None or not os.path.samestat(os.fstat(self._lock), self.path.stat()):
                self._release()
                self._lock = os.open(self.path, os.O_RDONLY)
                fcntl.flock(self._lock, fcntl.LOCK_SH)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._release()

    def remove_unless_held(self) -> None:
        with suppress(OSError):
            descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.remove()
            finally:
                os.close(descriptor)

    def segments(self) -> list[Segment]:
        return [segment for file in self._files() if (segment := Segment.parse(file.name))]

    def open(self, segment: Segment) -> BinaryIO:
        return (self.path / segment.name).open("rb")

    @contextmanager
    def draft(self, tag: str, rank: int) -> Iterator[BinaryIO]:
        """Opens a file for the rank's next segment. The newest stays intact, and an older one's pages are reused."""
        self._make()
        path = self._draft_path(tag, rank)
        older = sorted(segment for segment in self.segments() if (segment.tag, segment.rank) == (tag, rank))[:-1]
        for segment in older:
            (self.path / segment.name).replace(path)
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            yield file
            file.truncate()

    def open_draft(self, tag: str, rank: int) -> BinaryIO:
        return self._draft_path(tag, rank).open("rb")

    def publish(self, segment: Segment) -> None:
        self._draft_path(segment.tag, segment.rank).replace(self.path / segment.name)

    def read(self, segment: Segment, start: int, count: int) -> bytes:
        with self.open(segment) as file:
            return os.pread(file.fileno(), count, start)

    def receive(self, segment: Segment, start: int, block: Any) -> None:
        """Writes the next block of another node's segment, and publishes the segment after its last block."""
        earlier = [held for held in self.segments() if (held.tag, held.rank) == (segment.tag, segment.rank)]
        # With two earlier segments, the older one's pages are reused.
        if start == 0 and len(earlier) < 2 and self.used() + segment.size > self.room():
            raise OSError("the other node's memory is short")
        with self.draft(segment.tag, segment.rank) as file:
            file.seek(start)
            end = start + file.write(block)
            file.seek(segment.size)
        if end == segment.size:
            self.publish(segment)

    def store(self, segments: list[Segment], address: str, lease: str, timeout_s: float) -> None:
        """Writes the segments to the run at `address`, as shards of a checkpoint. Raises OSError or InputError."""
        with ExitStack() as closing:
            # A later failure may drop the segments, so they are all opened first.
            files = [closing.enter_context(self.open(segment)) for segment in segments]
            run = Location.parse(address)
            guarded = run.guarded(lambda: await_lease(run, lease, timeout_s, lambda: False))
            for segment, file in zip(segments, files, strict=True):
                target = checkpoint_folder(guarded, segment.step) / shard_name(segment.rank, segment.tag)
                target.write(_checked_blocks(file, segment))

    def keep_only(self, tag: str | None, step: int | None) -> None:
        """Deletes all but the segments of one attempt, and with a `step` all but those of that snapshot."""
        for file in self._files():
            segment = Segment.parse(file.name)
            is_of_attempt = file.name.startswith(f"{tag}.")
            is_of_step = step is None or (segment is not None and segment.step == step)
            if not (is_of_attempt and is_of_step):
                file.unlink(missing_ok=True)

    def drop(self, tag: str, rank: int) -> None:
        for file in self.path.glob(f"{tag}.{rank}.*"):
            file.unlink(missing_ok=True)

    def used(self) -> int:
        total = 0
        for file in self._files():
            with suppress(FileNotFoundError):
                total += file.stat().st_size
        return total

    def room(self) -> int:
        """Returns the bytes that the folder may hold in all, which is at most half of the memory that is left."""
        used = self.used()
        return min(shutil.disk_usage(SHARED_MEMORY).free + used, (_available_memory() + used) // 2)

    def _draft_path(self, tag: str, rank: int) -> Path:
        return self.path / f"{tag}.{rank}.draft"

    def _files(self) -> list[Path]:
        try:
            return list(self.path.iterdir())
        except FileNotFoundError:
            return []

    def _make(self) -> None:
        """Creates the folder. It may vanish at any time, since systemd empties shared memory when its user logs out."""
        self.path.mkdir(0o700, exist_ok=True)
        if self.path.lstat().st_uid != os.geteuid():
            raise PermissionError(f"{self.path} belongs to another user")

    def _release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def _available_memory() -> int:
    available = psutil.virtual_memory().available
    for limit, statistics, counted in _CGROUPS:
        # A limit of "max" is no number.
        with suppress(OSError, ValueError):
            usage = dict(line.split() for line in Path(statistics).read_text().splitlines())
            taken = sum(int(usage.get(name, 0)) for name in counted)
            available = min(available, int(Path(limit).read_text()) - taken)
    return available


@dataclass(frozen=True)
class SnapshotToResume:
    # As JSON, which the driver then encodes once for all nodes.
    manifest: str
    # For each of the manifest's files: its segment, and the nodes that hold that.
    segments: list[tuple[Segment, list[str]]]


@dataclass(frozen=True)
class SnapshotPlan:
    """Tells the ranks where to keep their snapshots, and which one to resume from."""

    # The name of each node's `SegmentFolder`.
    folders: dict[str, str]
    # For each node with ranks, the node that gets a second copy of their segments.
    partners: dict[str, str]
    resume: SnapshotToResume | None
