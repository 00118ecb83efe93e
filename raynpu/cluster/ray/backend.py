"""raynpu's Ray Train backend, which runs in Ray Train's controller. None of this imports torch."""

import threading
from dataclasses import dataclass
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig

from raynpu.cluster.ray import private
from raynpu.cluster.ray.mailbox import ControllerStarted, GroupEvent, WorkersEnded, WorkersPlaced


@dataclass
class ReportingConfig(BackendConfig):
    mailbox: Any
    group: str

    @property
    def backend_cls(self) -> type[Backend]:
        return ReportingBackend

    def post(self, event: GroupEvent) -> None:
        ray.get(self.mailbox.post.remote(self.group, event))

    def report_controller(self, controller: Any) -> None:
        self.post(ControllerStarted(ray.put(controller)))


class ReportingBackend(Backend):
    def on_start(self, worker_group: Any, config: ReportingConfig) -> None:
        config.post(WorkersPlaced(private.workers_of(worker_group)))

    def on_shutdown(self, worker_group: Any, config: ReportingConfig) -> None:
        config.post(WorkersEnded({index: str(error) for index, error in private.errors_of(worker_group).items()}))


def hold_device() -> None:
    """A Ray Train worker's whole job. The rank that uses the device is a child of the node process."""
    threading.Event().wait()
