"""Every use of Ray that its public interface does not cover. tests/test_ray_private.py fails when Ray changes one."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import ray
from ray._private import ray_constants, state
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.experimental.internal_kv import _internal_kv_get


@contextmanager
def loopback_only() -> Iterator[None]:
    """A Ray that starts meanwhile listens on loopback only."""
    spans_nodes = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    try:
        yield
    finally:
        if spans_nodes:
            ray_constants.ENABLE_RAY_CLUSTER = True
            del os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR]


def draining_nodes() -> set[str]:
    return set(state.state.get_draining_nodes())


def has_autoscaler(wait_s: float) -> bool:
    """Ray has no call for this. An autoscaler names its node types, where a fixed cluster's are `node_<id>`."""
    if is_autoscaler_v2():
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        types = [node.ray_node_type_name for node in (*status.active_nodes, *status.idle_nodes)]
    else:
        # The first report comes some seconds after the head has started.
        deadline = time.monotonic() + wait_s
        while not (report := _autoscaler_report()) and time.monotonic() < deadline:
            time.sleep(0.25)
        types = list(report.get("active_nodes", ()))
    return any(not re.fullmatch(r"node_[0-9a-f]{56}", name) for name in types)


def _autoscaler_report() -> dict[str, Any]:
    status = json.loads(_internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    return status.get("autoscaler_report") or {}


def let_reader_run_ahead(data_context: Any, blocks: int) -> None:
    """Ray Data collects a reader's output ten times a second, and by default lets it get only two blocks ahead."""
    data_context._max_num_blocks_in_streaming_gen_buffer = blocks


def workers_of(worker_group: Any) -> list[tuple[str, dict[str, list[str]]]]:
    """Each Ray Train worker's node id, and its device ids by resource."""
    return [(worker.metadata.node_id, worker.metadata.accelerator_ids) for worker in worker_group.get_workers()]


def errors_of(worker_group: Any) -> dict[int, Exception]:
    """By the worker's index in `workers_of`."""
    status = worker_group.get_latest_poll_status()
    return dict(status.errors) if status else {}


def abort(controller: Any) -> Any:
    return controller.abort.remote()


@cache
def trainer_class() -> Any:
    """Made on first use, since importing Ray Train takes seconds."""
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
    from ray.train.v2._internal.execution.callback import ControllerCallback
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class ReportController(ControllerCallback):
        """Gives the driver the handle with which it ends the run. `fit` offers that to Ctrl-C alone."""

        def __init__(self, report: Any) -> None:
            self._report = report

        def after_controller_start(self, train_run_context: Any) -> None:
            self._report(ray.get_runtime_context().current_actor)

    class NoResourceRequests(FixedScalingPolicy):
        """Ray would start one more process, to ask the autoscaler for nodes. A pending placement group asks too."""

        def after_controller_start(self, train_run_context: Any) -> None:
            pass

        def _maybe_send_resource_request(self) -> None:
            pass

    class Trainer(DataParallelTrainer):
        def __init__(self, report_controller: Any, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)
            self._report_controller = ReportController(report_controller)

        def _create_default_callbacks(self) -> list[Any]:
            # Each of these is one more process. The launcher cleans up, and there are no Ray data sets to share out.
            unused = (PlacementGroupCleanerCallback, DatasetsCallback)
            usual = [callback for callback in super()._create_default_callbacks() if not isinstance(callback, unused)]
            return [*usual, self._report_controller]

        def _initialize_and_run_controller(self, scaling_policy: Any, **others: Any) -> Any:
            return super()._initialize_and_run_controller(
                scaling_policy=NoResourceRequests(self.scaling_config), **others
            )

    return Trainer
