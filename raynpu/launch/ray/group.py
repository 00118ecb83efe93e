"""The driver's side of one `fit` of Ray Train: a fixed number of workers, which Ray places and replaces."""

from __future__ import annotations

import time
from concurrent.futures import wait
from contextlib import suppress

import ray
from ray.actor import ActorHandle
from ray.util.placement_group import PlacementGroup

from raynpu.launch.ray.coordinator import Status
from raynpu.launch.ray.errors import reason_of
from raynpu.launch.ray.keeper import Arrival, Request

_ENDING_S = 30


class WorkerGroup:
    """Starts a `fit` in the coordinator, and mirrors the status of its workers."""

    def __init__(self, coordinator: ActorHandle, request: Request) -> None:
        self._coordinator = coordinator
        self._id = request.id
        self.size = request.workers
        self.round = 0
        self.waiting_since = time.monotonic()
        # These three describe the present round. `workers` is None until Ray has placed them, and after `restart`.
        self.workers: list[Arrival] | None = None
        self.errors: dict[int, str] = {}
        self.is_admitted = False
        # Why `fit` has ended, if it has.
        self.ending: str | None = None
        self._ended_round = 0
        self._placement_group: str | None = None
        self._earlier_groups = set(ray.util.placement_group_table())
        coordinator.fit.remote(request)
        self._next = coordinator.next_status.remote(self._id).future()

    def poll(self, timeout_s: float = 0) -> None:
        """Applies the coordinator's new statuses, waiting up to `timeout_s` for the first."""
        while self.ending is None and wait([self._next], timeout_s).done:
            try:
                status = self._next.result()
                timeout_s = 0
                self._next = self._coordinator.next_status.remote(self._id).future()
            except ray.exceptions.RayError as error:
                status = Status(self.round, ending=reason_of(error))
            if status.round > self.round:
                self.round = status.round
                self.workers = None
                self.errors = {}
                self.is_admitted = False
            self.ending = status.ending
            if status.workers:
                self._placement_group = status.workers[0].placement_group
            if status.round > self._ended_round:
                self.workers = status.workers or self.workers
                self.errors = self.errors | status.errors

    def admit(self, attempt: str, keepers: dict[str, str]) -> None:
        """Makes the workers the ranks of that attempt. `keepers` maps each node's id to its keeper's name."""
        self.is_admitted = True
        self._coordinator.admit.remote(self._id, self.round, (attempt, keepers))

    def restart(self) -> None:
        """Ends the present round, so that Ray Train starts new workers."""
        self._coordinator.end_round.remote(self._id, self.round)
        self._ended_round = self.round
        self.waiting_since = time.monotonic()
        self.workers = None
        self.errors = {}
        self.is_admitted = False

    @property
    def has_devices(self) -> bool:
        """Whether Ray has reserved the devices, which it does seconds before the workers are up."""
        # Ray Train's placement group has no name, so this is a guess.
        job = ray.get_runtime_context().get_job_id()
        return self.workers is not None or any(
            id.endswith(job) and id not in self._earlier_groups and group["state"] == "CREATED" and not group["name"]
            for id, group in ray.util.placement_group_table().items()
        )

    def end(self) -> None:
        """Tells Ray Train to start no more workers. A request that still waits for devices is withdrawn within 15 s."""
        self._coordinator.end_fit.remote(self._id)

    def await_end(self) -> None:
        """Waits a limited time for `fit` to give up its devices, and then removes its placement group."""
        deadline = time.monotonic() + _ENDING_S
        while self.ending is None and time.monotonic() < deadline and self.has_devices:
            self.poll(0.1)
        # A controller that has died leaves the placement group behind. The workers have reported its id.
        if self._placement_group:
            with suppress(ray.exceptions.RayError):
                ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(self._placement_group)))
