"""Runs a function once on every node, taking no device."""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from raynpu.cluster.ray_address import EMBEDDED, address_of
from raynpu.config.schema import ClusterConfig

T = TypeVar("T")


@dataclass(frozen=True)
class Node:
    name: str
    address: str
    # Ray's count of the node's NPUs; None without Ray.
    npus: int | None


@dataclass(frozen=True)
class Answer(Generic[T]):
    node: Node
    value: T | None = None
    error: str | None = None


def node_name(host_name: str, node_id: str) -> str:
    """Several Ray nodes can share a host name."""
    return f"{host_name}/{node_id[:8]}"


def ask_each_node(cluster: ClusterConfig, question: Callable[[Node], T], timeout_s: float = 240) -> list[Answer[T]]:
    """Where no cluster is running, this machine is the only node."""
    if cluster.launcher == "ray" and address_of(cluster) != EMBEDDED:
        from raynpu.cluster import ray_cluster

        return ray_cluster.ask_each_node(cluster, question, timeout_s)
    node = Node(socket.gethostname(), socket.gethostname(), None)
    return [Answer(node, question(node))]
