"""The driver's connections to the node processes. There is one for each node, never one for each rank."""

from __future__ import annotations

import queue
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from raynpu.cluster.launcher import Launcher
from raynpu.config.schema import Config
from raynpu.distributed.rank_info import RankInfo
from raynpu.errors import RunFailed
from raynpu.snapshots.segments import new_folder_name
from raynpu.snapshots.transfer import SnapshotHost
from raynpu.training import messages
from raynpu.training.job import Job
from raynpu.training.messages import Message, Report, decode_report, encode, type_of_report

# Routine messages reach the driver in at most so many batches a second, from all nodes together.
_BATCHES_PER_S = 64
_MOST_FAILED_OPENINGS = 3
_CLOSING_S = 10


class NodeConnection(Protocol):
    def send(self, order: bytes) -> None: ...

    def receive(self) -> bytes:
        """Raises ConnectionError once the other end has gone, or the connection is closed."""

    def close(self) -> None: ...


@dataclass(eq=False)
class _Node:
    name: str
    connection: NodeConnection
    host: str | None
    listener: threading.Thread = field(init=False)


class NodeLauncher(Launcher):
    # The minimum time for which a node batches routine messages.
    _least_batch_s = 0.0

    def __init__(self, config: Config[Any, Any]) -> None:
        super().__init__(config)
        self._nodes: dict[str, _Node] = {}
        self._inbox: queue.SimpleQueue[tuple[_Node, bytes | ConnectionError]] = queue.SimpleQueue()
        self._secret = secrets.token_hex(32)
        # A node that is opened again finds its segments.
        self._folders: defaultdict[str, str] = defaultdict(new_folder_name)
        self._failed_openings: defaultdict[str, int] = defaultdict(int)
        self._in_use: set[str] = set()
        self._released: list[_Node] = []
        self._has_started = False
        # Takes the second copies when all ranks are on one node.
        self._backup_node: str | None = None

    def poll(self, timeout_s: float) -> list[Report]:
        received = []
        with suppress(queue.Empty):
            received.append(self._inbox.get(timeout=timeout_s))
            while len(received) < 1000:
                received.append(self._inbox.get_nowait())
        reports = []
        for node, batch in received:
            if self._nodes.get(node.name) is not node:
                continue
            if isinstance(batch, ConnectionError):
                self._on_lost(node, str(batch))
                continue
            for report in map(decode_report, batch.split(b"\n")):
                if report.attempt:
                    reports.append(report)
                elif isinstance(report.message, messages.NodeOpened):
                    self._on_opened(node, report.message.port)
                else:
                    self.on_node_message(report.message)
        return reports

    def start(self, attempt: str, job: Job, ranks: list[RankInfo]) -> None:
        by_node: defaultdict[str, list[RankInfo]] = defaultdict(list)
        for info in ranks:
            by_node[info.node].append(info)
        self._has_started, self._in_use = True, set(by_node)
        batch_s = max(self._least_batch_s, (len(by_node) - 1) / _BATCHES_PER_S)
        for node, own in by_node.items():
            self.send(messages.Start(attempt=attempt, job=job, ranks=own, batch_s=batch_s), [node])

    def send(self, order: Message, nodes: Iterable[str] | None = None) -> None:
        encoded = encode(order)
        if nodes is None:
            nodes = self._nodes
        for name in nodes:
            if name in self._nodes:
                self._nodes[name].connection.send(encoded)

    def partners(self, ranks: list[RankInfo]) -> dict[str, str]:
        nodes = list(dict.fromkeys(info.node for info in ranks))
        if len(nodes) > 1:
            return dict(zip(nodes, [*nodes[1:], nodes[0]], strict=True))
        backup = self._backup_node
        if backup and backup in self.holders and backup != nodes[0]:
            return {nodes[0]: backup}
        return {}

    def release_idle_nodes(self) -> None:
        for name in self._nodes.keys() - self._in_use - {self._backup_node}:
            self._release(name)

    def drop_node(self, node: str, reason: str) -> None:
        self.lost_nodes[node] = reason
        self.holders.pop(node, None)
        if dropped := self._nodes.pop(node, None):
            dropped.connection.close()

    def close(self, status: int) -> None:
        for name in list(self._nodes):
            self._release(name)
        # Segments must be gone when the job has ended. A node that never started a rank has none, and may be importing.
        deadline = time.monotonic() + (_CLOSING_S if self._has_started else 0)
        for node in self._released:
            node.listener.join(max(deadline - time.monotonic(), 0))
        while self._released:
            node = self._released.pop()
            node.connection.close()
            node.listener.join(60)

    def _open(self, name: str, connection: NodeConnection, host: str | None, linger_s: float = 0) -> None:
        """With a `host`, the node serves its segments there."""
        self._nodes[name] = node = _Node(name, connection, host)
        order = messages.OpenNode(
            node=name, folder=self._folders[name], host=host, secret=self._secret, linger_s=linger_s
        )
        connection.send(encode(order))
        node.listener = threading.Thread(target=self._listen, args=[node], name="raynpu-node", daemon=True)
        node.listener.start()

    def _release(self, name: str) -> None:
        self.send(messages.CloseNode(), [name])
        self.holders.pop(name, None)
        self._released.append(self._nodes.pop(name))

    def _listen(self, node: _Node) -> None:
        try:
            while True:
                batch = node.connection.receive()
                self._inbox.put((node, batch))
                if type_of_report(batch.rpartition(b"\n")[2]) is messages.NodeClosed:
                    node.connection.close()
                    return
        except ConnectionError as error:
            self._inbox.put((node, error))

    def _on_opened(self, node: _Node, port: int | None) -> None:
        address = (node.host, port) if node.host and port else None
        self.holders[node.name] = SnapshotHost(node.name, self._folders[node.name], address, self._secret)
        self._failed_openings[node.name] = 0

    def _on_lost(self, node: _Node, reason: str) -> None:
        if node.name not in self.holders:
            self._failed_openings[node.name] += 1
        self.drop_node(node.name, reason)
        if self._failed_openings[node.name] >= _MOST_FAILED_OPENINGS:
            raise RunFailed(f"raynpu does not start on node {node.name}: {reason}\n`raynpu doctor` checks the nodes.")
