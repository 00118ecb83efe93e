"""Connects to a Ray cluster or starts an embedded one, and says what it can supply."""

import json
import logging
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray._private import ray_constants, state
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.experimental.internal_kv import _internal_kv_get

from raynpu.accelerators.kinds import KINDS
from raynpu.cluster.fleet import usable_cores
from raynpu.cluster.nodes import Answer, Node, T, node_name
from raynpu.cluster.ray_address import EMBEDDED, address_of
from raynpu.config.environment import scoped_environment
from raynpu.config.schema import ClusterConfig, Config
from raynpu.errors import InputError
from raynpu.redaction import redact
from raynpu.tracking.console import Console

# An embedded cluster has no dashboard to read these, and gathering them takes a tenth of a core.
WITHOUT_MONITORING = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_enable_timeline": "0",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
}
# Ray lowers its workers' priority, and those that relay heartbeats would then wait behind the ranks.
_WHEN_EMBEDDED = WITHOUT_MONITORING | {"RAY_worker_niceness": "0"}


@contextmanager
def connection(cluster: ClusterConfig, least_workers: int = 1) -> Iterator[bool]:
    """Yields whether the cluster is an embedded one. A connection that the caller made is used, and left open."""
    if ray.is_initialized():
        yield False
        return
    address = address_of(cluster)
    options: dict[str, Any] = {"logging_level": logging.ERROR}
    spans_nodes = ray_constants.ENABLE_RAY_CLUSTER
    if address == EMBEDDED:
        most_workers = (cluster.worker_range or (1, 1))[1]
        options |= {"num_cpus": max(usable_cores(), least_workers, most_workers), "include_dashboard": False}
        # Ray then listens on loopback only.
        ray_constants.ENABLE_RAY_CLUSTER = False
        os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    try:
        try:
            with scoped_environment(_WHEN_EMBEDDED | dict(os.environ) if address == EMBEDDED else {}), _as_nohup():
                ray.init(address, **options)
        except (ConnectionError, ray.exceptions.AuthenticationError) as error:
            raise InputError(f"Cannot join the Ray cluster at {redact(address)}: {error}") from None
        yield address == EMBEDDED
    finally:
        ray.shutdown()
        if address == EMBEDDED and spans_nodes:
            ray_constants.ENABLE_RAY_CLUSTER = True
            del os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR]


@contextmanager
def _as_nohup() -> Iterator[None]:
    """A hang-up reaches the whole process group, and an embedded cluster must last until the job has saved."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, earlier)


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def ask_each_node(cluster: ClusterConfig, question: Callable[[Node], T], timeout_s: float) -> list[Answer[T]]:
    with connection(cluster):
        # Ray hides a node's devices from a task that asks for none, unless told not to.
        unmasked = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1"}}
        ask = ray.remote(num_cpus=0, max_retries=0, runtime_env=unmasked)(lambda node: question(node))
        pending = {}
        for facts in sorted(live_nodes(), key=lambda facts: (facts["NodeManagerAddress"], facts["NodeID"])):
            name = node_name(facts["NodeManagerHostname"], facts["NodeID"])
            node = Node(name, facts["NodeManagerAddress"], int(facts["Resources"].get("NPU", 0)))
            pending[node] = ask.options(label_selector={"ray.io/node-id": facts["NodeID"]}).remote(node)
        ray.wait(list(pending.values()), num_returns=len(pending), timeout=timeout_s)
        answers: list[Answer[T]] = []
        for node, answer in pending.items():
            try:
                answers.append(Answer(node, ray.get(answer, timeout=1)))
            except ray.exceptions.GetTimeoutError:
                answers.append(Answer(node, error=f"no answer within {timeout_s:g} s"))
            except ray.exceptions.RayError as error:
                answers.append(Answer(node, error=str(getattr(error, "cause", error)).strip().splitlines()[-1]))
        return answers


def draining_nodes() -> set[str]:
    return set(state.state.get_draining_nodes())


@dataclass(frozen=True)
class Demand:
    device: str
    least: int
    most: int

    @property
    def resource(self) -> str:
        return KINDS[self.device].resource

    def shortage(self) -> str | None:
        free, total = (int(of().get(self.resource, 0)) for of in (ray.available_resources, ray.cluster_resources))
        need = f"The job needs {self.least} {self.resource}; the cluster has {total}, of which {free} are free."
        return need if free < self.least else None


def demand_of(config: Config[Any, Any], may_autoscale: bool) -> Demand:
    """Read from the cluster's resources, since the driver's node may have no device."""
    cluster, present = config.cluster, ray.cluster_resources()
    device: str = cluster.device
    if device == "auto":
        device = next((name for name, kind in KINDS.items() if present.get(kind.resource)), "cpu")
        if device == "cpu" and may_autoscale and _has_autoscaler(patience_s=0):
            Console().warn("No NPU or GPU is up, so CPUs are used. Name cluster.device to have the autoscaler add one.")
    resource = KINDS[device].resource
    workers = config.useful_workers(_auto_workers(device))
    least, most = cluster.worker_range or (workers, workers)
    supply = present.get(resource, 0)
    if least > supply and not (may_autoscale and _has_autoscaler(patience_s=12)):
        hint = "Lower cluster.workers, or add nodes." if supply else "`raynpu doctor` checks the nodes."
        raise InputError(f"The job needs {least} {resource}, and the cluster has {supply:g} and no autoscaler. {hint}")
    return Demand(device, least, most)


def _auto_workers(device: str) -> int:
    if device == "cpu":
        return max(sum(min(int(node["Resources"].get("CPU", 0)), 2) for node in live_nodes()), 1)
    resource = KINDS[device].resource
    return int(ray.available_resources().get(resource, 0)) or int(ray.cluster_resources().get(resource, 1))


def _has_autoscaler(patience_s: float) -> bool:
    """Ray has no call for this. An autoscaler names its node types, where a fixed cluster's are `node_<id>`."""
    if is_autoscaler_v2():
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        types = [node.ray_node_type_name for node in (*status.active_nodes, *status.idle_nodes)]
    else:
        # The first report comes some seconds after the head has started.
        deadline = time.monotonic() + patience_s
        while not (report := _autoscaler_report()) and time.monotonic() < deadline:
            time.sleep(0.25)
        types = list(report.get("active_nodes", ()))
    return any(not re.fullmatch(r"node_[0-9a-f]{56}", name) for name in types)


def _autoscaler_report() -> dict[str, Any]:
    status = json.loads(_internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    return status.get("autoscaler_report") or {}
