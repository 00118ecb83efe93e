"""raynpu's Ray Train backend, and the function that each Ray Train worker runs. None of this imports torch."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.callback import ControllerCallback
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from raynpu.accelerators.kinds import KINDS
from raynpu.cluster.host import Host
from raynpu.cluster.nursery import adopt_host
from raynpu.cluster.placement import Placed, seats_for
from raynpu.training.link import receive, send

DRIVER, CONTROLLER = "driver", "controller"
_ROUTINE, _GATHER_S = ("beat", "progress"), 0.6


@dataclass
class SeatingConfig(BackendConfig):
    mailbox: Any
    device: str
    patience_s: float

    @property
    def backend_cls(self) -> type[Backend]:
        return SeatingBackend


class SeatingBackend(Backend):
    """Runs in Ray Train's controller, around each worker group's life."""

    def on_start(self, worker_group: Any, config: SeatingConfig) -> None:
        workers = worker_group.get_workers()
        cores = {node["NodeID"]: int(node["Resources"].get("CPU", 1)) for node in ray.nodes()}
        resource = None if config.device == "cpu" else KINDS[config.device].resource
        placed = [
            Placed(
                facts.node_id,
                facts.hostname,
                facts.node_ip,
                cores[facts.node_id],
                str(facts.accelerator_ids[resource][0]) if resource else None,
            )
            for facts in (worker.metadata for worker in workers)
        ]
        message = {
            "kind": "seated",
            "seats": seats_for(placed, config.device),
            "queues": [worker.actor._actor_id.hex() for worker in workers],
            "nodes": [worker.node_id for worker in placed],
            # By reference, since the mailbox would import all of Ray Train to read their handles.
            "actors": ray.put([worker.actor for worker in workers]),
        }
        ray.get(config.mailbox.post.remote({DRIVER: [message]}))

    def on_shutdown(self, worker_group: Any, config: SeatingConfig) -> None:
        """Ray resizes by ending every worker, so it is held here until the driver has had them save."""
        status = worker_group.get_latest_poll_status()
        failed = sorted(status.errors) if status else []
        ray.get(config.mailbox.collect.remote(CONTROLLER, 0))
        ray.get(config.mailbox.post.remote({DRIVER: [{"kind": "leaving", "failed": failed}]}))
        if status and not failed and not status.finished:
            ray.get(config.mailbox.collect.remote(CONTROLLER, config.patience_s))


class ReportController(ControllerCallback):
    """Gives the driver the handle with which it ends the run. `fit` offers that to Ctrl-C alone."""

    def __init__(self, mailbox: Any) -> None:
        self._mailbox = mailbox

    def after_controller_start(self, train_run_context: Any) -> None:
        actor = ray.put(ray.get_runtime_context().current_actor)
        self._mailbox.post.remote({DRIVER: [{"kind": "controller", "actor": actor}]})


class Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Each of these two is one more process. `RayFleet` cleans up, and there are no Ray data sets to share out."""
        unused = (PlacementGroupCleanerCallback, DatasetsCallback)
        return [callback for callback in super()._create_default_callbacks() if not isinstance(callback, unused)]


class _Unannounced(FixedScalingPolicy):
    def after_controller_start(self, train_run_context: Any) -> None:
        """Ray would start one more process here, which asks the autoscaler for nodes."""

    def _maybe_send_resource_request(self) -> None:
        """Nor is that request renewed."""


class EmbeddedTrainer(Trainer):
    """For a cluster that has no autoscaler and no other job."""

    def _initialize_and_run_controller(self, scaling_policy: Any, **others: Any) -> Any:
        if isinstance(scaling_policy, FixedScalingPolicy):
            scaling_policy = _Unannounced(self.scaling_config)
        return super()._initialize_and_run_controller(scaling_policy=scaling_policy, **others)


def host_ranks(options: dict[str, Any]) -> None:
    """Holds the worker's device, and passes orders and messages between the driver and the rank that uses it."""
    mailbox, queue = options["mailbox"], ray.get_runtime_context().get_actor_id()
    connection, close = _open_host(options)

    def pass_orders() -> None:
        while True:
            for order in ray.get(mailbox.collect.remote(queue, 60)):
                send(connection, order)

    threading.Thread(target=pass_orders, name="raynpu-orders", daemon=True).start()
    try:
        while True:
            messages = [receive(connection)]
            # Each call through Ray takes milliseconds from the rank's cores, so routine messages wait for company.
            deadline = time.monotonic() + _GATHER_S * (messages[0]["kind"] in _ROUTINE)
            while (left := deadline - time.monotonic()) > 0 and connection.poll(left):
                messages.append(receive(connection))
                if messages[-1]["kind"] not in _ROUTINE:
                    deadline = 0
            ray.get(mailbox.post.remote({DRIVER: messages}))
    finally:
        close()


def _open_host(options: dict[str, Any]) -> tuple[Connection, Callable[[], None]]:
    if options["nursery"] and (connection := adopt_host(options["nursery"])):
        return connection, connection.close
    # Ray sets this to the worker's CPU count, which would pass for the user's own choice.
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    host = Host(options["device"], options["preload"], environment | options["environment"])
    return host.connection, host.close
