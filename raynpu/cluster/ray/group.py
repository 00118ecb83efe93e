"""One Ray Train run: a fixed number of workers, which Ray places, and replaces when one is lost."""

from __future__ import annotations

import re
import tempfile
import threading
import time
import uuid
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import ray
from ray import train
from ray.util.placement_group import PlacementGroup

from raynpu.cluster.placement import WorkerPlacement
from raynpu.cluster.ray import private
from raynpu.cluster.ray.backend import ReportingConfig, hold_device
from raynpu.cluster.ray.connection import name_of
from raynpu.cluster.ray.demand import Demand, selector_without
from raynpu.cluster.ray.errors import reason_of
from raynpu.cluster.ray.mailbox import ControllerStarted, WorkersEnded, WorkersPlaced
from raynpu.distributed.rank_info import Place
from raynpu.errors import RunFailed


class WorkerGroup:
    def __init__(self, mailbox: Any, demand: Demand, size: int, excluded: Collection[Place], run_name: str) -> None:
        self.size, self.excluded, self._demand = size, excluded, demand
        self.waiting_since = time.monotonic()
        # None until Ray has placed the workers, and while it replaces them.
        self.placed: list[WorkerPlacement] | None = None
        self._backend = ReportingConfig(mailbox, uuid.uuid4().hex)
        self._next_event = mailbox.collect.remote(self._backend.group)
        self._controller: Any = None
        self._earlier_groups = set(ray.util.placement_group_table())
        self._fit_error: BaseException | None = None
        # Ray Train stores nothing that outlives the job.
        self._scratch = tempfile.TemporaryDirectory(prefix="raynpu-")
        trainer = private.trainer_class()(
            self._backend.report_controller,
            hold_device,
            backend_config=self._backend,
            scaling_config=train.ScalingConfig(
                num_workers=size,
                use_gpu=demand.device == "cuda",
                resources_per_worker={demand.resource: 1},
                label_selector=selector_without(excluded),
            ),
            run_config=train.RunConfig(
                name="raynpu-" + re.sub(r"[^\w-]", "_", run_name, flags=re.ASCII),
                storage_path=self._scratch.name,
                # The driver counts failures, and ends the run.
                failure_config=train.FailureConfig(max_failures=-1),
                logging_config=train.LoggingConfig("CRITICAL"),
            ),
        )
        # Outside the main thread, `fit` leaves the signal handlers alone.
        self._fit_thread = threading.Thread(target=self._fit, args=[trainer], daemon=True)
        self._fit_thread.start()

    def poll(self, timeout_s: float = 0) -> str | None:
        """Keeps `placed` current. Returns Ray's reason if it has ended the workers."""
        if not self._fit_thread.is_alive():
            raise RunFailed(f"Ray Train ended the job: {self._fit_error}")
        reason = None
        while ray.wait([self._next_event], timeout=timeout_s)[0]:
            event = ray.get(self._next_event)
            self._next_event, timeout_s = self._backend.mailbox.collect.remote(self._backend.group), 0
            match event:
                case ControllerStarted():
                    self._controller = ray.get(event.controller)
                case WorkersPlaced():
                    self.placed = self._locate(event)
                case WorkersEnded():
                    reason = self._describe(event)
                    self.placed, self.waiting_since = None, time.monotonic()
        return reason

    @property
    def has_devices(self) -> bool:
        """Ray reserves them seconds before the workers are up."""
        return self.placed is not None or "CREATED" in self._placement_groups().values()

    def end(self) -> None:
        deadline = time.monotonic() + 60
        with suppress(RunFailed, ray.exceptions.RayError):
            while self._controller is None and time.monotonic() < deadline:
                self.poll(0.1)
            if self._controller is not None:
                # While it waits for devices, the controller does not respond.
                ray.wait([private.abort(self._controller)], timeout=5 if self.placed else 0.5)
                ray.kill(self._controller)
            for id, state in self._placement_groups().items():
                if state != "REMOVED":
                    ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(id)))
        self._fit_thread.join(5)
        self._scratch.cleanup()

    def _fit(self, trainer: Any) -> None:
        try:
            trainer.fit()
        except Exception as error:
            self._fit_error = error

    def _locate(self, event: WorkersPlaced) -> list[WorkerPlacement]:
        nodes, placed = {node["NodeID"]: node for node in ray.nodes()}, []
        for node_id, devices in event.workers:
            node = nodes[node_id]
            device_id = None if self._demand.device == "cpu" else str(devices[self._demand.resource][0])
            cores = int(node["Resources"].get("CPU", 1))
            placed.append(WorkerPlacement(name_of(node), node["NodeManagerAddress"], cores, device_id))
        return placed

    def _describe(self, event: WorkersEnded) -> str:
        if not event.errors or not self.placed:
            return "Ray has ended the workers."
        index = min(event.errors)
        return f"Ray lost worker {index}, on {self.placed[index].place}: {reason_of(event.errors[index])}"

    def _placement_groups(self) -> dict[str, str]:
        """The states of those that Ray Train has made for this group, by id. Others of this job have a name."""
        job = ray.get_runtime_context().get_job_id()
        return {
            id: group["state"]
            for id, group in ray.util.placement_group_table().items()
            if id.endswith(job) and id not in self._earlier_groups and not group["name"]
        }
