"""Reaches a cluster's nodes without taking a device. Where no cluster is running, this machine is the only node."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from raynpu.config.schema import ClusterConfig
from raynpu.launch.answers import Answer, Node, T
from raynpu.launch.bad_devices import BadDevices
from raynpu.launch.ray.address import EMBEDDED, address_of


def ask_each_node(cluster: ClusterConfig, question: Callable[[Node], T], timeout_s: float = 540) -> list[Answer[T]]:
    """Runs `question` once on every node, and returns each node's result or error."""
    if _has_cluster(cluster):
        from raynpu.launch.ray import survey

        return survey.ask_each_node(cluster, question, timeout_s)
    node = Node(socket.gethostname(), socket.gethostname(), None)
    return [Answer(node, question(node))]


@contextmanager
def bad_devices_of(cluster: ClusterConfig, storage: str) -> Iterator[BadDevices]:
    """Opens the list of bad devices: the Ray cluster's if one is running, and otherwise the one in `storage`."""
    if _has_cluster(cluster):
        from raynpu.launch.ray.connection import ClusterBadDevices, connection

        with connection(cluster):
            yield ClusterBadDevices()
    else:
        yield BadDevices(storage)


def _has_cluster(cluster: ClusterConfig) -> bool:
    return cluster.launcher == "ray" and address_of(cluster) != EMBEDDED
