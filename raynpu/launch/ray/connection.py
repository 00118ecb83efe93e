"""Connects to a Ray cluster, or starts an embedded one."""

import logging
import math
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TypedDict

import ray

from raynpu.config.environment import scoped_environment
from raynpu.config.schema import ClusterConfig
from raynpu.errors import InputError
from raynpu.launch.bad_devices import BadDevices
from raynpu.launch.launcher import usable_cores
from raynpu.launch.placement import node_name
from raynpu.launch.ray import private
from raynpu.launch.ray.address import EMBEDDED, address_of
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
_WHEN_EMBEDDED = WITHOUT_MONITORING | {"RAY_worker_niceness": "0"}
NODE_ID = "ray.io/node-id"
_IS_EMBEDDED = "raynpu/embedded"


class RayNode(TypedDict):
    """The fields that raynpu reads from an entry of `ray.nodes()`."""

    NodeID: str
    NodeManagerAddress: str
    NodeManagerHostname: str
    Resources: dict[str, float]
    Labels: dict[str, str]


class ClusterBadDevices(BadDevices):
    """The list of bad devices in the Ray cluster's key-value store, which all its jobs share. Needs a connection."""

    def __init__(self) -> None:
        pass

    def _nodes(self) -> set[str]:
        return set(map(ray_node_name, live_nodes()))

    _entries = staticmethod(private.stored_values)
    _put = staticmethod(private.store_value)
    _delete = staticmethod(private.delete_value)


@contextmanager
def connection(cluster: ClusterConfig, least_workers: int = 1) -> Iterator[bool]:
    """Connects to Ray, and yields whether the cluster is an embedded one, which was started for this block.

    If the caller has connected already, that connection is used and left open.
    """
    if ray.is_initialized():
        yield False
        return
    address = address_of(cluster)
    is_embedded = address == EMBEDDED
    what = "Starting Ray on this machine" if is_embedded else "Joining the Ray cluster"
    Console().say(f"{what}. With its workers, that can take half a minute.")
    options: dict[str, object] = {"logging_level": logging.ERROR}
    if is_embedded:
        most_workers = (cluster.worker_range or (1, 1))[1]
        cores = math.ceil(max(least_workers, most_workers) * cluster.resources.get("CPU", 1))
        options |= {"num_cpus": max(usable_cores(), cores), "include_dashboard": False, "labels": {_IS_EMBEDDED: "1"}}
    with private.loopback_only() if is_embedded else nullcontext():
        try:
            # Older releases warn that this is to become their default.
            environment = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"} | (_WHEN_EMBEDDED if is_embedded else {})
            try:
                with scoped_environment(environment | dict(os.environ)), _ignoring_sighup():
                    ray.init(address, **options)
            except (ConnectionError, ray.exceptions.AuthenticationError) as error:
                raise InputError(f"Cannot join the Ray cluster at {redact(address)}: {error}") from None
            yield is_embedded
        finally:
            ray.shutdown()


@contextmanager
def _ignoring_sighup() -> Iterator[None]:
    """Ignores SIGHUP within the block, so that the processes started there ignore it too.

    SIGHUP reaches the whole process group, and an embedded cluster must last until the job has saved.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, earlier)


def live_nodes() -> list[RayNode]:
    return [node for node in ray.nodes() if node["Alive"]]


def ray_node_name(node: RayNode) -> str:
    """Returns the name by which raynpu shows and excludes a Ray node."""
    host = str(node["NodeManagerHostname"])
    # An embedded cluster's node gets a new id in each job, so it goes by its host's name alone.
    return host if _IS_EMBEDDED in node["Labels"] else node_name(host, node["NodeID"])
