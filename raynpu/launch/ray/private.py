"""Every use of Ray that its public interface does not cover.

tests/unit/launch/test_ray_private.py fails when Ray changes one.
"""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import ray
from ray._private import ray_constants, state, worker
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.experimental import internal_kv

if TYPE_CHECKING:
    from ray.data import DataContext

_NAMESPACE = "raynpu.bad-devices"


@contextmanager
def loopback_only() -> Iterator[None]:
    """Makes a Ray that starts within this block listen on loopback only."""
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
    """Returns the ids of the nodes that Ray is draining."""
    return set(state.state.get_draining_nodes())


def has_dashboard() -> bool:
    return bool(worker.get_dashboard_url())


def free_resources() -> dict[str, dict[str, float]]:
    """Returns each node's free resources, by the node's id."""
    return dict(state.available_resources_per_node())


def stored_values() -> list[bytes]:
    """Returns all entries about bad devices from the key-value store of the cluster's head."""
    keys = internal_kv._internal_kv_list("", namespace=_NAMESPACE)
    return list(filter(None, (internal_kv._internal_kv_get(key, namespace=_NAMESPACE) for key in keys)))


def store_value(key: str, entry: bytes) -> None:
    internal_kv._internal_kv_put(key, entry, namespace=_NAMESPACE)


def delete_value(key: str) -> None:
    internal_kv._internal_kv_del(key, namespace=_NAMESPACE)


def has_autoscaler(wait_s: float) -> bool:
    """Returns whether the cluster has an autoscaler, waiting up to `wait_s` for its first report."""
    if is_autoscaler_v2():
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        types = [node.ray_node_type_name for node in (*status.active_nodes, *status.idle_nodes)]
    else:
        # The first report comes some seconds after the head has started.
        deadline = time.monotonic() + wait_s
        while not (report := _autoscaler_report()) and time.monotonic() < deadline:
            time.sleep(0.25)
        types = list(report.get("active_nodes", ()))
    # Ray has no call for this. An autoscaler names its node types, where a fixed cluster's are `node_<id>`.
    return any(not re.fullmatch(r"node_[0-9a-f]{56}", name) for name in types)


def _autoscaler_report() -> dict[str, Any]:
    status = json.loads(internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    return status.get("autoscaler_report") or {}


def let_reader_run_ahead(data_context: DataContext, blocks: int) -> None:
    """Lets a Ray Data reader produce up to `blocks` blocks before they are collected."""
    # Ray Data collects a reader's output ten times a second, and by default lets it get only two blocks ahead.
    data_context._max_num_blocks_in_streaming_gen_buffer = blocks


def ray_train_classes() -> tuple[type, type]:
    """Returns the base class of a controller's callback, and a trainer class. Ray marks both as developer API."""
    from ray.train.v2._internal.execution.callback import ControllerCallback
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class Trainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[object]:
            # Each of these starts a process. There are no Ray data sets to share out, and the driver cleans up.
            unused = ("DatasetsCallback", "DatasetsSetupCallback", "PlacementGroupCleanerCallback")
            return [each for each in super()._create_default_callbacks() if type(each).__name__ not in unused]

    return ControllerCallback, Trainer
