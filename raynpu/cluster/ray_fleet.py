"""Devices from Ray Train, which places the workers, replaces lost ones and follows the autoscaler."""

from __future__ import annotations

import os
import re
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any

from raynpu.cluster.fleet import Departure, Fleet, preload_for
from raynpu.cluster.nursery import Nursery
from raynpu.cluster.ray_address import will_embed
from raynpu.config.environment import scoped_environment
from raynpu.config.schema import Config
from raynpu.errors import RunFailed
from raynpu.training.link import Message

# The driver's variables that reach the workers, and those among them that describe one node only.
_FORWARDED = re.compile(
    r"(HCCL|ASCEND|ACL|NPU|NCCL|GLOO|PYTORCH|TORCH|TORCHINDUCTOR|AWS|HF|TOKENIZERS|RAYNPU)_\w+"
    r"|TASK_QUEUE_ENABLE|CPU_AFFINITY_CONF|COMBINED_ENABLE|INF_NAN_MODE_ENABLE|MULTI_STREAM_MEMORY_REUSE"
)
_OF_ONE_NODE = re.compile(r"HCCL_IF_IP|ASCEND_\w*(VISIBLE_DEVICES|PATH|HOME|DEVICE_ID)|TORCH_DEVICE_BACKEND_AUTOLOAD")
_TRAIN_DEFAULTS = {
    # An elastic run may first ask for a node that has just gone.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",
    # The driver watches for drains itself, which saves a process at each start.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # Relative paths are then relative to the job's upload on each node.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


def forwarded_environment() -> dict[str, str]:
    variables = {k: v for k, v in os.environ.items() if _FORWARDED.fullmatch(k) and not _OF_ONE_NODE.fullmatch(k)}
    # Inside a Ray job, this one was set by Ray.
    if "OMP_NUM_THREADS" in os.environ and "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ:
        variables["OMP_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"]
    return variables


class RayFleet(Fleet):
    """Ray is imported by `request`, so that bad input is found without it."""

    def __init__(self, config: Config[Any, Any]) -> None:
        super().__init__(config)
        self._cleanup = ExitStack()
        self._group: Message = {}
        self._controller: Any = None
        self._letter: Any = None
        self._fit_error: BaseException | None = None
        self._controller_waits = False
        self._nodes_checked_at = 0.0
        self._earlier_groups: set[str] = set()
        self._nursery: Nursery | None = None
        if config.cluster.device in ("auto", "cpu") and sys.platform == "linux" and will_embed(config.cluster):
            self._nursery = Nursery(preload_for(config, "cpu"))
            self._cleanup.callback(self._nursery.close)

    def request(self) -> None:
        import ray

        from raynpu.cluster import ray_cluster
        from raynpu.cluster.ray_mailbox import Mailbox

        environment = forwarded_environment()
        embedded = self._cleanup.enter_context(
            ray_cluster.connection(self.config.cluster, self.config.engine.tensor_parallel)
        )
        self._demand = ray_cluster.demand_of(self.config, not embedded)
        if self._nursery and not (embedded and self._demand.device == "cpu"):
            self._nursery.close()
            self._nursery = None
        self._earlier_groups = set(self._placement_groups())
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._mailbox: Any = (
            ray.remote(Mailbox).options(num_cpus=0, max_concurrency=65536, label_selector=here).remote()
        )
        self._cleanup.callback(ray.kill, self._mailbox)
        # Each check takes milliseconds from the ranks' cores, and one machine loses no node.
        checks = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "2" if embedded else "0.5"}
        self._cleanup.enter_context(scoped_environment(_TRAIN_DEFAULTS | checks | dict(os.environ)))
        # Outside the main thread, `fit` leaves the signal handlers alone.
        self._fitting = threading.Thread(target=self._fit, args=[self._trainer(environment, embedded)], daemon=True)
        self._fitting.start()
        self._cleanup.callback(self._end_fit)

    def _trainer(self, environment: dict[str, str], embedded: bool) -> Any:
        from ray import train

        from raynpu.cluster.ray_backend import EmbeddedTrainer, ReportController, SeatingConfig, Trainer, host_ranks

        demand, config = self._demand, self.config
        options = {"mailbox": self._mailbox, "device": demand.device, "environment": environment}
        options |= {"preload": preload_for(config, demand.device), "nursery": self._nursery and self._nursery.address}
        return (EmbeddedTrainer if embedded else Trainer)(
            _bound(host_ranks, options),
            backend_config=SeatingConfig(self._mailbox, demand.device, config.recovery.stop_timeout_s + 30),
            scaling_config=train.ScalingConfig(
                num_workers=demand.least if demand.least == demand.most else (demand.least, demand.most),
                use_gpu=demand.device == "cuda",
                resources_per_worker={demand.resource: 1},
                elastic_resize_monitor_interval_s=config.cluster.resize_every_s,
            ),
            run_config=train.RunConfig(
                name="raynpu-" + re.sub(r"[^\w-]", "_", config.run.name or "job", flags=re.ASCII),
                # Ray Train stores nothing that outlives the job.
                storage_path=self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="raynpu-")),
                # The driver counts failures, and ends the run.
                failure_config=train.FailureConfig(max_failures=-1),
                logging_config=train.LoggingConfig("CRITICAL"),
                callbacks=[ReportController(self._mailbox)],
            ),
        )

    def _fit(self, trainer: Any) -> None:
        try:
            trainer.fit()
        except Exception as error:
            self._fit_error = error

    def poll(self, timeout_s: float) -> list[Message]:
        import ray

        from raynpu.cluster.ray_backend import DRIVER

        if not self._fitting.is_alive():
            raise RunFailed(f"Ray Train ended the job: {self._fit_error}")
        self._letter = self._letter or self._mailbox.collect.remote(DRIVER, 30)
        try:
            letters = ray.get(self._letter, timeout=max(timeout_s, 0.001))
            self._letter = None
            messages = [letter for letter in letters if not self._absorb(letter)]
        except ray.exceptions.GetTimeoutError:
            messages = []
        except ray.exceptions.RayError as error:
            raise RunFailed(f"The connection to the Ray cluster was lost: {error}") from None
        if self.seats and not self.departure and time.monotonic() - self._nodes_checked_at > 1:
            self._check_for_drains()
        return messages

    def _absorb(self, letter: Message) -> bool:
        import ray

        if letter["kind"] == "controller":
            self._controller = ray.get(letter["actor"])
        elif letter["kind"] == "seated":
            self._group = letter | {"actors": ray.get(letter["actors"])}
            if not self.departure:
                self._take_seats()
        elif letter["kind"] == "leaving":
            group, self._group = self._group, {}
            self._controller_waits = not letter["failed"]
            if self.seats and letter["failed"] and group:
                self.departure = Departure(False, f"Ray lost worker {group['seats'][letter['failed'][0]]}.")
            elif self.seats and not self.departure:
                self.departure = Departure(True, "the cluster's size has changed")
            elif not self.seats:
                self.vacate()
        else:
            return False
        return True

    def _take_seats(self) -> None:
        self._seated = self._group
        self.seats = sorted(self._group["seats"], key=lambda seat: seat.rank) if self._group else None

    def _check_for_drains(self) -> None:
        from raynpu.cluster.ray_cluster import draining_nodes

        self._nodes_checked_at, draining = time.monotonic(), draining_nodes()
        for seat, node in zip(self._seated["seats"], self._seated["nodes"], strict=True):
            if node in draining:
                self.departure = Departure(True, f"node {seat.node} is being drained")

    def vacate(self) -> None:
        import ray

        from raynpu.cluster.ray_backend import CONTROLLER

        if self._controller_waits:
            self._mailbox.post.remote({CONTROLLER: ["saved"]})
        elif self.seats and self._group is self._seated:
            # Ray Train then starts a new group.
            for actor in self._group["actors"]:
                ray.kill(actor)
            self._group = {}
        self._controller_waits, self.departure = False, None
        self._take_seats()

    def shortage(self) -> str | None:
        """Ray shows the job's own devices as taken from the moment it places them, seconds before they are seated."""
        return None if "CREATED" in self._placement_groups().values() else self._demand.shortage()

    def _placement_groups(self) -> dict[str, str]:
        """The states of those that this job has made since `request`, by id."""
        import ray

        job = ray.get_runtime_context().get_job_id()
        groups = ray.util.placement_group_table().items()
        return {id: group["state"] for id, group in groups if id.endswith(job) and id not in self._earlier_groups}

    def start(self, orders: list[Message]) -> None:
        pairs = zip(self._seated["queues"], self._seated["seats"], strict=True)
        self._mailbox.post.remote({queue: [orders[seat.rank]] for queue, seat in pairs})

    def tell(self, order: Message) -> None:
        self._mailbox.post.remote({queue: [order] for queue in self._seated["queues"]})

    def _end_fit(self) -> None:
        import ray
        from ray.util.placement_group import PlacementGroup

        from raynpu.cluster.ray_backend import CONTROLLER

        deadline = time.monotonic() + 60
        with suppress(RunFailed, ray.exceptions.RayError):
            while self._controller is None and time.monotonic() < deadline:
                self.poll(0.1)
            self._mailbox.post.remote({CONTROLLER: ["ended"]})
            if self._controller is not None:
                # While it waits for devices, the controller answers nothing.
                ray.wait([self._controller.abort.remote()], timeout=5)
                ray.kill(self._controller)
            for id, state in self._placement_groups().items():
                if state != "REMOVED":
                    ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(id)))
        self._fitting.join(5)

    def close(self, status: int) -> None:
        self._cleanup.close()


def _bound(function: Any, options: dict[str, Any]) -> Any:
    """Ray would show a `train_loop_config` on its dashboard, and the options hold credentials."""

    def raynpu_worker() -> None:
        function(options)

    return raynpu_worker
