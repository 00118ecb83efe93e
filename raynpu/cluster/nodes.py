"""Runs a function once on every node, taking no device."""

import socket
from collections.abc import Callable

from raynpu.cluster.answers import Answer, Node, T
from raynpu.cluster.ray.address import EMBEDDED, address_of
from raynpu.config.schema import ClusterConfig


def ask_each_node(cluster: ClusterConfig, question: Callable[[Node], T], timeout_s: float = 540) -> list[Answer[T]]:
    """Where no cluster is running, this machine is the only node."""
    if cluster.launcher == "ray" and address_of(cluster) != EMBEDDED:
        from raynpu.cluster.ray import survey

        return survey.ask_each_node(cluster, question, timeout_s)
    node = Node(socket.gethostname(), socket.gethostname(), None)
    return [Answer(node, question(node))]
