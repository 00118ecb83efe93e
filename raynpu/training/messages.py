"""All messages between the driver and the ranks. On the wire, each message is one line."""

from __future__ import annotations

from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from raynpu.checkpoint.index import Index
from raynpu.checkpoint.manifest import Progress, ShardFile
from raynpu.distributed.rank_info import RankInfo
from raynpu.training.job import Job

Metrics = dict[str, int | float]
# "peer" is the effect of another rank's failure. "device" is a device that has proved faulty, and "busy" a device that
# a process which has just ended still holds. "outage" means that the storage with the data is unreachable.
Cause = Literal["input", "memory", "error", "killed", "hang", "lost", "peer", "device", "busy", "outage"]
# What a rank was doing when its device ran out of memory. "other" is such work as saving, or a callback's.
Shortage = Literal["set-up", "step", "evaluation", "other"]
# Which time limit a phase has: a step's, that of slow work, or that of opening and checking a device.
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
    """Parses a line into a message. Raises KeyError or ValueError if it is not one."""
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
    """Tells the ranks of one node to begin an attempt."""

    attempt: str
    job: Job
    # All ranks of the node. Each process picks its own entry.
    ranks: list[RankInfo]


class ClaimPorts(Message):
    """Tells each of these ranks to claim the first free block of HCCL ports, from block `least` on."""

    ranks: list[int]
    least: int


class Meet(Message):
    """Gives the ranks the rendezvous address and their HCCL settings."""

    address: str
    port: int
    port_block: int
    rank_table: str | None


class Stop(Message):
    """Tells the ranks to save at the end of this step, and then stop."""


class Release(Message):
    """Tells a rank that outlives a failed attempt to free that attempt's memory and process groups."""


class Exit(Message):
    """Tells a rank to end its process at once."""

    status: int


# Orders to Ray Train's workers


class Committed(Message):
    """Names a committed checkpoint, which the worker reports to Ray Train."""

    step: int
    metrics: Metrics


class Dismissed(Message):
    """Tells a worker to return to Ray Train, once it has reported every checkpoint."""


class Will(Message):
    """Holds what another process needs to commit the last checkpoint, if the driver is killed first."""

    run: str
    lease: str
    tag: str
    manifest_facts: dict[str, Any]
    data_stamps: dict[str, tuple[int, int] | None]
    storage_timeout_s: float
    # The manifest of a snapshot that the nodes are writing to storage, as JSON.
    snapshot: str | None = None


class Orphaned(Message):
    """Says that the driver has died."""


# About a rank's process


class Frozen(Message):
    """Says that a signal has stopped a rank's process, or has continued it."""

    frozen: bool


class Exited(Message):
    """Says that a rank's process has ended."""

    on_order: bool
    # None where the process was not the driver's child.
    code: int | None = None
    step: int = 0
    stack: str = ""
    # The fatal signal that Python caught, such as "Segmentation fault".
    crash: str | None = None
    # Ray's explanation.
    reason: str = ""
    killed_for_memory: bool = False


# From a rank


class Pace(BaseModel):
    """A rank's timings over the attempt, from which the watchdog finds stragglers."""

    step: int
    last_step_s: float
    stepping_s: float
    busy_s: float
    samples: int


class Heartbeat(Message):
    """A heartbeat, which says how far the rank has come."""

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
    """Says that a rank is ready for the rendezvous."""

    # The port of the TCPStore. Only rank 0 has one.
    port: int | None
    host_name: str
    physical_id: int
    cann_log: str | None


class PortsClaimed(Message):
    block: int


class Started(Message):
    """Describes a rank's device and software."""

    pid: int
    device: str
    backend: str
    chip: str
    # Only each node's first rank sends these.
    versions: dict[str, str] | None
    precision: str | None = None
    fused_ops: list[str] = []
    peak_tflops: float | None = None


class Damaged(Message):
    """Says that the checkpoint of this step has failed its checksums."""

    step: int
    reason: str


class SnapshotUnusable(Message):
    step: int


class Resumed(Message):
    """Describes the checkpoint or snapshot that the ranks have loaded."""

    step: int
    layout: dict[str, Any]
    config: dict[str, Any]
    from_memory: bool
    scores_since: int = 0


class Training(Message):
    """Says that the ranks are set up, and begin to train."""

    step: int
    layout: dict[str, Any]
    # The number of trainable parameters, after the callbacks' `before_training`.
    trainable: int
    # Which checks of the devices' results the layout allows, if they are on.
    checks: str | None = None


class Stepped(Message):
    """Reports rank 0's progress, with any metrics to log."""

    is_routine = True
    step: int
    time: float
    metrics: Metrics
    # The step's loss. None for a step that this attempt has not taken, or has skipped.
    loss: float | None
    # False during a streak of non-finite gradients.
    gradient_is_finite: bool
    # The seconds of the steps that the run has kept, and this attempt's seconds by activity.
    kept_s: float
    spent: dict[str, float]


class ShardIndex(Message):
    """Says which shard holds which elements of each tensor, in this attempt's checkpoints and snapshots."""

    index: Index


class StateCopied(Message):
    """Says that the ranks are writing this step's state. It is sent after every metric up to that step."""

    to: Literal["storage", "memory"]
    progress: Progress
    metrics: Metrics | None
    # `score_of` applied to `metrics`.
    score: float | None = None
    # The step's training and evaluation metrics, for Ray Train.
    step_metrics: Metrics = {}
    # How long the copy stalled training.
    held_s: float
    # Whether it is pinned or the best, so that no later state can stand in for it.
    is_kept: bool = False


class ShardWritten(Message):
    is_routine = True
    step: int
    file: ShardFile | None
    error: str | None = None


class Verified(Message):
    """Says that the devices have passed their check after this step."""

    step: int


class Verdict(Message):
    """Says what is to blame for a gradient that is not finite, or for a loss spike."""

    step: int
    # "data" stands for the data and the model together.
    cause: Literal["device", "kernel", "data"]
    text: str
    # The guilty fused operators. With the cause "kernel" and none, it is the compiler.
    kernels: list[str] = []
    # The first module whose values were not finite, and where the samples came from.
    module: str | None = None
    samples: list[str] = []


class Telemetry(Message):
    is_routine = True
    readings: dict[str, float]


class Artifact(Message):
    path: str


class Warned(Message):
    text: str


class Done(Message):
    outcome: dict[str, Any]


class Released(Message):
    """Says that a rank has carried out a `Release`."""


class Failed(Message):
    cause: Cause
    text: str
    step: int = 0
    detail: str = ""
    # Whether a restart would only hit the same error.
    repeats: bool = False
    # The ranks whose devices may be at fault, where that is not simply the sender's.
    suspects: list[int] = []
    # These are set if the device is out of memory: its size, and how much of that tensors can take. A CPU has neither.
    short_of_memory_in: Shortage | None = None
    device_mb: float | None = None
    room_mb: float | None = None
    # Whether one of those devices has computed something wrongly, which puts its earlier results in doubt.
    is_wrong_result: bool = False


# From the watchdog


class Slowest(Message):
    """Says that this rank is the slowest."""

    # The time of the rank's own work, divided by the median rank's.
    ratio: float
    is_new_straggler: bool


# From a submitted job to the process that follows it, as lines of the job's log


class ProgressLine(Message):
    step: int
    last_step: int
    text: str
    metrics: Metrics
    is_record: bool
