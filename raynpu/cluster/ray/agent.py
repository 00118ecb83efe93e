"""The actor that owns a node's node process, and passes orders and reports between that and the driver."""

import os
import re
import threading
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raynpu.cluster.ray.errors import reason_of
from raynpu.cluster.spawner import RankSpawner

# The driver's variables that reach the ranks, those among them that never do, and those for which a node's own wins.
_FORWARDED = re.compile(
    r"(HCCL|ASCEND|ACL|NPU|NCCL|GLOO|PYTORCH|TORCH|TORCHINDUCTOR|AWS|HF|TOKENIZERS|RAYNPU)_\w+"
    r"|TASK_QUEUE_ENABLE|CPU_AFFINITY_CONF|COMBINED_ENABLE|INF_NAN_MODE_ENABLE|MULTI_STREAM_MEMORY_REUSE"
)
_NODE_SPECIFIC = re.compile(r"HCCL_IF_IP|ASCEND_\w*(VISIBLE_DEVICES|PATH|HOME|DEVICE_ID)|TORCH_DEVICE_BACKEND_AUTOLOAD")
_MAY_DIFFER_BY_NODE = re.compile(r"\w+_SOCKET_IFNAME|HCCL_LOGIC_SUPERPOD_ID|NCCL_IB_(HCA|GID_INDEX)|CPU_AFFINITY_CONF")


def forwarded_environment() -> dict[str, str]:
    variables = {k: v for k, v in os.environ.items() if _FORWARDED.fullmatch(k) and not _NODE_SPECIFIC.fullmatch(k)}
    # Inside a Ray job, this one was set by Ray.
    if "OMP_NUM_THREADS" in os.environ and "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ:
        variables["OMP_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"]
    return variables


def rank_environment(of_node: dict[str, str], forwarded: dict[str, str]) -> dict[str, str]:
    own = {name: value for name, value in of_node.items() if _MAY_DIFFER_BY_NODE.fullmatch(name)}
    # Ray sets this to the actor's CPU count, which would be mistaken for the user's own setting.
    return {name: value for name, value in of_node.items() if name != "OMP_NUM_THREADS"} | forwarded | own


class Agent:
    def __init__(self, device: str, forwarded: dict[str, str]) -> None:
        self._spawner = RankSpawner(device, rank_environment(dict(os.environ), forwarded))
        self._lock = threading.Lock()
        self._out_of_order: dict[int, bytes] = {}
        self._next = 0

    def deliver(self, number: int, order: bytes) -> None:
        """Ray may run a threaded actor's calls in any order, so each order has a number."""
        with self._lock:
            self._out_of_order[number] = order
            while self._next in self._out_of_order:
                self._spawner.send(self._out_of_order.pop(self._next))
                self._next += 1

    def collect(self) -> bytes:
        return self._spawner.receive()


class AgentConnection:
    """The driver's end of the connection to an agent."""

    def __init__(self, node_id: str, device: str, forwarded: dict[str, str]) -> None:
        on_node = NodeAffinitySchedulingStrategy(node_id, soft=False)
        options = {"num_cpus": 0, "max_concurrency": 4, "scheduling_strategy": on_node}
        self._agent: Any = ray.remote(Agent).options(**options).remote(device, forwarded)
        self._sent = 0

    def send(self, order: bytes) -> None:
        self._agent.deliver.remote(self._sent, order)
        self._sent += 1

    def receive(self) -> bytes:
        try:
            return bytes(ray.get(self._agent.collect.remote()))
        except ray.exceptions.RayError as error:
            raise ConnectionError(reason_of(error)) from None

    def close(self) -> None:
        with suppress(ray.exceptions.RayError):
            ray.kill(self._agent)
