"""Runs a function once on every node of a Ray cluster."""

from collections.abc import Callable

import ray

from raynpu.config.schema import ClusterConfig
from raynpu.launch.answers import Answer, Node, T
from raynpu.launch.ray.connection import NODE_ID, connection, live_nodes, ray_node_name


def ask_each_node(cluster: ClusterConfig, question: Callable[[Node], T], timeout_s: float) -> list[Answer[T]]:
    with connection(cluster):
        # Ray hides a node's devices from a task that asks for none, unless told not to.
        unmasked = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1"}}
        ask = ray.remote(num_cpus=0, max_retries=0, runtime_env=unmasked)(lambda node: question(node))
        pending = {}
        for facts in sorted(live_nodes(), key=lambda facts: (facts["NodeManagerAddress"], facts["NodeID"])):
            node = Node(ray_node_name(facts), facts["NodeManagerAddress"], int(facts["Resources"].get("NPU", 0)))
            pending[node] = ask.options(label_selector={NODE_ID: facts["NodeID"]}).remote(node)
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
