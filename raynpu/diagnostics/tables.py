"""Builds an HCCL rank table from what each node reports about its chips."""

import os
from functools import partial

from raynpu.accelerators.npu import hccn, rank_table, smi
from raynpu.config.schema import ClusterConfig
from raynpu.errors import InputError
from raynpu.launch.answers import Node
from raynpu.launch.nodes import ask_each_node


def cluster_rank_table(cluster: ClusterConfig, hccn_path: str) -> str:
    """Returns the JSON text of a rank table for all the NPU nodes of the cluster."""
    answers = ask_each_node(cluster, partial(_node_facts, hccn_path))
    for answer in answers:
        if answer.error:
            raise InputError(f"Node {answer.node.name}: {answer.error}")
    nodes = [answer.value for answer in answers if answer.value]
    if not nodes:
        raise InputError("No node of the cluster has an NPU. `raynpu doctor` checks the nodes.")
    return rank_table.build(nodes).to_json()


def _node_facts(hccn_path: str, node: Node) -> rank_table.NodeFacts | None:
    """Collects the chip ids and addresses of the node that it runs on. Returns None for a node without NPUs."""
    if node.npus == 0:
        return None
    try:
        physical_ids = smi.physical_ids()
    except smi.SmiError as error:
        raise InputError(f"The chips' physical ids are unknown: {error}") from None
    mask = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "").split(",")
    logical_ids = [int(part) for part in mask if part.strip().isdigit()] or sorted(physical_ids)
    # One server needs no device addresses, and `build` says so when several do.
    devices = hccn.read(hccn_path) if os.path.exists(hccn_path) or hccn_path != hccn.DEFAULT_PATH else []
    return rank_table.NodeFacts(node.address, logical_ids[: node.npus], physical_ids, devices)
