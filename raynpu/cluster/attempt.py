"""One start of the ranks, followed until all have ended, and the cause if they ended badly."""

from __future__ import annotations

import signal
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

from raynpu.accelerators.npu import rank_table
from raynpu.cluster.fleet import Departure, Fleet
from raynpu.cluster.placement import check_tensor_groups
from raynpu.cluster.watchdog import Hang, Stragglers, Watchdog
from raynpu.distributed.seat import Seat
from raynpu.errors import InputError, RaynpuError, RunFailed
from raynpu.training.job import Job
from raynpu.training.link import Message

_KILL_TIMEOUT_S = 10


@dataclass(frozen=True)
class Failure:
    # "input", "memory", "error", "killed", "hang", "lost", or "peer" for the effect of another rank's failure.
    cause: str
    text: str
    seat: Seat | None = None
    step: int = 0
    detail: str = ""
    # Whether a restart would only meet it again.
    repeats: bool = False

    def __str__(self) -> str:
        if self.seat is None or self.cause == "input" or (self.repeats and not self.detail):
            return f"{self.text}\n{self.detail}".strip()
        when = f"at step {self.step}" if self.step else "while starting"
        what = "is stuck" if self.cause == "hang" else "failed"
        return f"Worker {self.seat} {what} {when}: {self.text}\n{self.detail}".strip()

    def as_error(self) -> RaynpuError:
        return (InputError if self.cause == "input" and self.step <= 1 else RunFailed)(str(self))


class Attempt:
    def __init__(self, fleet: Fleet, seats: list[Seat], job: Job) -> None:
        check_tensor_groups(seats, fleet.config.engine.tensor_parallel)
        self._fleet, self.seats, self._job = fleet, seats, job
        self._id = uuid.uuid4().hex
        self._recovery = fleet.config.recovery
        self._watchdog, self._stragglers = Watchdog(len(seats), self._recovery), Stragglers()
        self._arrivals: dict[int, Message] = {}
        self._exited: set[int] = set()
        self._failures: list[Failure] = []
        self._stop_deadline: float | None = None
        self._kill_deadline: float | None = None
        self._has_work_to_save = self._hang_reported = False
        # Each rank's last word, if it ended well.
        self.outcomes: dict[int, Message] = {}

    @property
    def failure(self) -> Failure | None:
        """The first failure that is not merely a broken connection to the rank that failed."""
        if len(self.outcomes) == len(self.seats):
            return None
        return min(self._failures, key=lambda failure: failure.cause == "peer", default=None)

    def run(self, on_message: Callable[[Message], None], should_stop: Callable[[], bool]) -> None:
        job = asdict(self._job)
        self._fleet.start([{"order": "start", "attempt": self._id, "job": job, "seat": asdict(s)} for s in self.seats])
        ticked = compared = time.monotonic()
        while len(self._exited) < len(self.seats):
            for message in self._fleet.poll(0.2):
                if message.get("attempt") == self._id:
                    self._handle(message, on_message)
            now, departure = time.monotonic(), self._fleet.departure
            if departure and not departure.planned:
                self._failures.append(Failure("lost", departure.reason, step=self._watchdog.beats[0]["step"]))
                return
            if should_stop() or departure:
                self._stop(now)
            if self._kill_deadline is not None:
                if now > self._kill_deadline:
                    self._give_up()
                    return
            elif hang := self._watchdog.tick(now - ticked):
                self._on_hang(hang, on_message)
            elif now - compared > 0.5:
                compared = now
                for rank, ratio in self._stragglers.check(self._watchdog.beats):
                    on_message({"kind": "straggler", "rank": rank, "ratio": ratio})
            ticked = now

    def abandon(self) -> None:
        """End the ranks without a save."""
        self._kill()

    def _handle(self, message: Message, on_message: Callable[[Message], None]) -> None:
        rank = message["rank"]
        match message["kind"]:
            case "beat":
                self._watchdog.hear(message)
            case "frozen":
                self._watchdog.set_frozen(rank, message["frozen"])
            case "arrived":
                self._arrivals[rank] = message
                if len(self._arrivals) == len(self.seats):
                    self._introduce()
            case "done":
                self.outcomes[rank] = message
            case "failed":
                fields = {name: message[name] for name in message.keys() - {"kind", "attempt", "rank"}}
                self._fail(Failure(seat=self.seats[rank], **fields))
            case "exited":
                self._on_exit(rank, message)
            case kind:
                self._has_work_to_save |= kind == "training"
                on_message(message)

    def _introduce(self) -> None:
        first, path, table = self._arrivals[0], self._fleet.config.cluster.rank_table, None
        if path and self.seats[0].device == "npu":
            arrivals = [self._arrivals[seat.rank] for seat in self.seats]
            slots = [(s.address, a["host_name"], a["physical_id"]) for s, a in zip(self.seats, arrivals, strict=True)]
            try:
                table = rank_table.align(rank_table.load(path), slots).to_json()
            except InputError as error:
                self._fail(Failure("input", f"cluster.rank_table={path}: {error}", repeats=True))
                return
        meeting = {"address": self.seats[0].address, "port": first["port"], "first_device": first["physical_id"]}
        self._fleet.tell({"order": "meet", "rank_table": table, **meeting})

    def _on_exit(self, rank: int, message: Message) -> None:
        self._exited.add(rank)
        self._watchdog.set_ended(rank)
        seat, code = self.seats[rank], message["code"]
        step = message.get("step") or self._watchdog.beats[rank]["step"]
        if message["stack"]:
            latest = {"step": step, "detail": message["stack"]}
            self._failures = [replace(f, **latest) if f.seat == seat else f for f in self._failures]
        if not message["on_order"] and rank not in self.outcomes and all(f.seat != seat for f in self._failures):
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
            hint = " The kernel does that when the node runs out of memory." if code == -signal.SIGKILL else ""
            self._fail(Failure("killed", f"its process {how}.{hint}", seat, step))

    def _on_hang(self, hang: Hang, on_message: Callable[[Message], None]) -> None:
        seat, beat, others = self.seats[hang.ranks[0]], hang.beat, hang.ranks[1:]
        sign = "heartbeat" if hang.silent else f"progress in {beat['phase']}"
        text = f"no {sign} for {hang.seconds:.0f} s."
        if others:
            text += f" The same goes for ranks {', '.join(map(str, others[:16]))}{', ...' if len(others) > 16 else ''}."
        failure = Failure("hang", text, seat, beat["step"], beat["stack"] or "")
        if self._fleet.restarts or len(self.seats) > 1:
            self._fail(failure, dump=hang.ranks[:1] if hang.silent else [])
        elif not self._hang_reported:
            # The only rank shares the driver's process, where it may be paused in a debugger.
            self._hang_reported = True
            on_message({"kind": "warning", "rank": 0, "text": str(failure)})

    def _stop(self, now: float) -> None:
        if not self._has_work_to_save:
            self._kill()
        elif self._stop_deadline is None:
            self._stop_deadline = now + self._recovery.stop_timeout_s
            self._fleet.tell({"order": "stop"})
        elif now > self._stop_deadline and self._kill_deadline is None:
            limit = self._recovery.stop_timeout_s
            self._fail(Failure("hang", f"The workers did not save within recovery.stop_timeout_s={limit:g} s."))

    def _fail(self, failure: Failure, dump: list[int] | None = None) -> None:
        self._failures.append(failure)
        self._kill(dump)

    def _kill(self, dump: list[int] | None = None) -> None:
        if self._kill_deadline is None:
            self._kill_deadline = time.monotonic() + _KILL_TIMEOUT_S
            self._fleet.tell({"order": "kill", "dump": dump or []})

    def _give_up(self) -> None:
        seat = next(seat for seat in self.seats if seat.rank not in self._exited)
        self._failures.append(Failure("lost", f"Worker {seat} does not answer; its node may be lost."))
        self._fleet.departure = Departure(planned=False, reason=self._failures[-1].text)
