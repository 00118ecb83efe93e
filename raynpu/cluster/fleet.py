"""The devices of a job, as the driver sees them, whichever launcher provides them."""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from raynpu.config.schema import Config
from raynpu.distributed.seat import Seat
from raynpu.errors import Interrupted, RunFailed
from raynpu.training.link import Message

_SETTLE_S, _REMIND_EVERY_S = 2, 15


@dataclass(frozen=True)
class Departure:
    """Why the present seats are going away. A planned departure leaves time to save."""

    planned: bool
    reason: str


class Fleet(ABC):
    # Whether a failed rank can be ended and started again.
    restarts = True

    def __init__(self, config: Config[Any, Any]) -> None:
        self.config = config
        self.seats: list[Seat] | None = None
        self.departure: Departure | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(getattr(error, "exit_status", 1) if error else 0)

    @abstractmethod
    def request(self) -> None:
        """Ask for the devices. Raises InputError if they can never come."""

    @abstractmethod
    def poll(self, timeout_s: float) -> list[Message]:
        """The ranks' messages. This also keeps `seats` and `departure` current."""

    @abstractmethod
    def start(self, orders: list[Message]) -> None:
        """One order for each seat."""

    @abstractmethod
    def tell(self, order: Message) -> None:
        """Pass an order to every rank."""

    @abstractmethod
    def close(self, status: int) -> None: ...

    def vacate(self) -> None:  # noqa: B027
        """Give up the present seats, whose ranks have ended or do not answer, and ask for new ones."""

    def shortage(self) -> str | None:
        """What is missing, while the seats cannot come yet."""
        return None

    def await_seats(self, on_wait: Callable[[str], None], interrupted: Callable[[], bool]) -> list[Seat]:
        started, supplied, reminded = time.monotonic(), 0.0, -float("inf")
        timeout_s = self.config.cluster.wait_timeout_s
        while True:
            self.poll(0 if self.seats else 0.1)
            if self.departure:
                self.vacate()
            if interrupted():
                raise Interrupted("Stopped while waiting for workers.")
            if self.seats:
                return self.seats
            waited, shortage = time.monotonic() - started, self.shortage()
            # Workers that have their devices take a while to start, which a short deadline does not count.
            if waited > timeout_s + (0 if shortage else self.config.recovery.slow_phase_timeout_s):
                reason = shortage or "They did not start."
                raise RunFailed(f"No workers after cluster.wait_timeout_s={timeout_s:g} s. {reason}")
            # For a moment Ray shows the job's own devices as taken by someone else.
            supplied = supplied if shortage else waited
            if waited - supplied > min(_SETTLE_S, timeout_s / 4) and waited - reminded > _REMIND_EVERY_S:
                on_wait(f"Waiting for workers, for at most {timeout_s - waited:.0f} s more. {shortage}")
                reminded = waited


def preload_for(config: Config[Any, Any], device: str) -> list[str]:
    """What a host imports for its ranks. transformers and DeepSpeed touch a GPU or NPU, which no fork survives."""
    if device != "cpu":
        return ["torch"]
    modules = ["raynpu.training.session", "raynpu.engines.ddp", "torch._dynamo"]
    if config.task == "lm":
        family = dict(config.model).get("family", "gpt_neox")
        modules += ["raynpu.tasks.lm.task", f"transformers.models.{family}.modeling_{family}"]
    elif config.task == "segmentation":
        modules += ["raynpu.tasks.segmentation.task", "matplotlib.figure"]
    if config.engine.name == "fsdp":
        modules.append("raynpu.engines.fsdp")
    return modules + (["deepspeed"] if config.engine.stage else [])


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def open_fleet(config: Config[Any, Any]) -> Fleet:
    if config.cluster.launcher == "local":
        from raynpu.cluster.local import local_fleet

        return local_fleet(config)
    from raynpu.cluster.ray_fleet import RayFleet

    return RayFleet(config)
