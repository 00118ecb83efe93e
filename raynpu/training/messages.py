"""Everything that the driver and the ranks say to each other. On the wire, each message is one line."""

from __future__ import annotations

from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from raynpu.checkpoint.index import Index
from raynpu.checkpoint.manifest import Progress, ShardFile
from raynpu.distributed.rank_info import RankInfo
from raynpu.training.job import Job

Metrics = dict[str, int | float]
# "peer" is the effect of another rank's failure. "device" is proof against a device, and "busy" is one that a process
# which has just ended still holds. "outage" is that of the store which the data is read from.
Cause = Literal["input", "memory", "error", "killed", "hang", "lost", "peer", "device", "busy", "outage"]
# Which limit a phase has: a step's, that of slow work, or that of opening and checking a device.
Patience = Literal["step", "slow", "device"]
# The one phase in which a rank waits for nothing but its own device.
OPENING = "opening its device"

_TYPES: dict[bytes, type[Message]] = {}


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants", defer_build=True)
    # Under Ray, a node holds routine messages back, and sends them in batches.
    is_routine: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _TYPES[cls.__name__.encode()] = cls


class Report(NamedTuple):
    """A message to the driver, from a rank or about it."""

    attempt: str
    rank: int
    message: Message


def encode(message: Message) -> bytes:
    return f"{type(message).__name__} {message.model_dump_json()}".encode()


def decode(line: bytes) -> Message:
    """Raises KeyError or ValueError for a line that is no message."""
    name, _, content = line.partition(b" ")
    return _TYPES[name].model_validate_json(content)


def encode_report(message: Message, attempt: str, rank: int) -> bytes:
    return f"{attempt} {rank} ".encode() + encode(message)


def decode_report(line: bytes) -> Report:
    attempt, rank, rest = line.split(b" ", 2)
    return Report(attempt.decode(), int(rank), decode(rest))


def type_of_report(line: bytes) -> type[Message]:
    return _TYPES[line.split(b" ", 3)[2]]


# Orders to the ranks


class Start(Message):
    attempt: str
    job: Job
    # Those of one node, among which a rank finds its own.
    ranks: list[RankInfo]


class ClaimPorts(Message):
    """These ranks each claim the first free block of HCCL's ports from `least` on."""

    ranks: list[int]
    least: int


class Meet(Message):
    address: str
    port: int
    port_block: int
    rank_table: str | None


class Stop(Message):
    """Save at the end of this step, and end."""


class Exit(Message):
    """End the rank's process now."""

    status: int


# Orders to Ray Train's workers


class Committed(Message):
    """A checkpoint to report to Ray Train."""

    step: int
    metrics: Metrics


class Dismissed(Message):
    """Return to Ray Train, once every checkpoint is reported."""


class Will(Message):
    """What another process needs to commit the last checkpoint, should the driver be killed first."""

    run: str
    lease: str
    tag: str
    manifest_facts: dict[str, Any]
    data_stamps: dict[str, tuple[int, int] | None]
    storage_timeout_s: float
    # The manifest of a snapshot that the nodes are writing to storage, as JSON.
    snapshot: str | None = None


class Orphaned(Message):
    """The driver has died."""


# About a rank's process


class Frozen(Message):
    """A rank's process has been stopped by a signal, or continued."""

    frozen: bool


class Exited(Message):
    on_order: bool
    # None where the process was not the driver's child.
    code: int | None = None
    step: int = 0
    stack: str = ""
    # The fatal signal that Python caught, such as "Segmentation fault".
    crash: str | None = None
    # What Ray says of it.
    reason: str = ""
    killed_for_memory: bool = False


# From a rank


class Pace(BaseModel):
    """Totals of an attempt, from which stragglers are found."""

    step: int
    last_step_s: float
    stepping_s: float
    busy_s: float
    samples: int


class Beat(Message):
    is_routine = True
    # Every rank marks the same places, so that their counts can be compared.
    mark: int = 0
    collectives: int = 0
    # Whether it waits for another stage of a pipeline.
    awaits_stage: bool = False
    step: int = 0
    phase: str = "start-up"
    patience: Patience = "slow"
    pace: Pace | None = None
    stack: str | None = None
    # Why the rank cannot read its data at present.
    outage: str | None = None


class Arrived(Message):
    # Of rank 0's store.
    port: int | None
    host_name: str
    physical_id: int
    cann_log: str | None


class PortsClaimed(Message):
    block: int


class Started(Message):
    pid: int
    device: str
    backend: str
    chip: str
    # From each node's first rank.
    versions: dict[str, str] | None
    precision: str | None = None
    fused_ops: list[str] = []
    peak_tflops: float | None = None


class Damaged(Message):
    step: int
    reason: str


class SnapshotUnusable(Message):
    step: int


class Resumed(Message):
    step: int
    layout: dict[str, Any]
    config: dict[str, Any]
    from_memory: bool
    scores_since: int = 0


class Training(Message):
    step: int
    layout: dict[str, Any]
    # The parameters that train, once the callbacks have had their say.
    trainable: int


class Stepped(Message):
    is_routine = True
    step: int
    time: float
    metrics: Metrics
    # That step's own. None for a step that this attempt has not taken, or has skipped.
    loss: float | None
    # False during a streak of non-finite gradients.
    gradient_is_finite: bool
    kept_s: float
    spent: dict[str, float]


class ShardIndex(Message):
    """Where each tensor's elements are, in every checkpoint and snapshot of this attempt."""

    index: Index


class StateCopied(Message):
    """The ranks are writing the state of this step. It follows every metric up to that step."""

    to: Literal["storage", "memory"]
    progress: Progress
    metrics: Metrics | None
    # What `score_of` makes of those.
    score: float | None = None
    # The step's own and its evaluation's, for Ray Train.
    step_metrics: Metrics = {}
    held_s: float
    # Whether it is pinned or the best, so that no later state can stand in for it.
    is_kept: bool = False


class ShardWritten(Message):
    is_routine = True
    step: int
    file: ShardFile | None
    error: str | None = None


class Telemetry(Message):
    is_routine = True
    readings: dict[str, float]


class Artifact(Message):
    path: str


class Warned(Message):
    text: str


class Done(Message):
    outcome: dict[str, Any]


class Failed(Message):
    cause: Cause
    text: str
    step: int = 0
    detail: str = ""
    # Whether a restart would only meet it again.
    repeats: bool = False
    # The ranks whose devices may be at fault, where that is not simply the sender's.
    suspects: list[int] = []


# From the watchdog


class Slowest(Message):
    # Its own work's time over the median rank's.
    ratio: float
    is_new_straggler: bool


# From a submitted job to the process that follows it, as lines of the job's log


class ProgressLine(Message):
    step: int
    last_step: int
    text: str
    metrics: Metrics
    is_record: bool


class JobFailed(Message):
    text: str
