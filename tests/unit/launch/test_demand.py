"""Which of a shared Ray cluster's nodes a job takes."""

import pytest

from raynpu import InputError
from raynpu.config.loading import load_config
from raynpu.distributed.rank_info import Place
from raynpu.launch.ray import demand
from raynpu.launch.ray.connection import ray_node_name
from raynpu.redaction import redact_all
from tests.support.runs import overrides

KIND = "ray.io/accelerator-type"


def node(id, npus, resources=None, **labels):
    resources = {"NPU": npus, "CPU": 32} | (resources or {})
    return {"NodeID": id, "NodeManagerHostname": id, "Resources": resources, "Labels": {"ray.io/node-id": id, **labels}}


NODES = [
    node("a", 8, rack="1", **{KIND: "Ascend910B3"}),
    node("b", 8, {"accelerator_type:Ascend910B3": 1}, rack="2"),
    node("c", 8, rack="2", **{KIND: "Ascend910B4"}),
    node("head", 0),
]


@pytest.fixture
def demand_of(monkeypatch):
    def demand_of(*layers, taken=None):
        free = {each["NodeID"]: each["Resources"] | {"NPU": 8 - (taken or {}).get(each["NodeID"], 0)} for each in NODES}
        monkeypatch.setattr(demand.private, "free_resources", lambda: free)
        return demand.Demand(load_config(list(layers)), may_autoscale=False)

    monkeypatch.setattr(demand, "live_nodes", lambda: NODES)
    return demand_of


def test_a_job_takes_the_kind_of_chip_with_the_most_that_are_free_and_no_other(demand_of):
    for taken, workers, avoided in (({}, 16, "c"), ({"a": 8, "b": 1}, 8, "a,b")):
        asked = demand_of(taken=taken)
        assert (asked.most, asked.selector(())) == (workers, {"ray.io/node-id": f"!in({avoided})"})
    assert demand_of("cluster.workers=12", taken={"a": 8, "b": 1}).selector(()) == {"ray.io/node-id": "!in(c)"}
    with pytest.raises(InputError, match="needs 24 NPU of the kind Ascend910B3, and the cluster has 16"):
        demand_of("cluster.workers=24")


@pytest.mark.parametrize(
    ("label", "nodes"),
    [("rack=1", "a"), ("rack=!2", "a"), ("rack=in(1, 2)", "ab"), (f"{KIND}=!in(Ascend910B3,x)", "b")],
)
def test_labels_choose_the_nodes_also_after_a_trip_through_the_command_line(demand_of, label, nodes):
    asked = demand_of(*overrides(f"cluster.labels.{label}"))
    assert "".join(each["NodeID"] for each in asked.nodes(())) == nodes
    assert asked.selector(()).items() >= dict([label.split("=")]).items()


def test_the_users_choice_of_nodes_and_an_exclusion_both_hold(demand_of):
    asked = demand_of({"cluster.labels": {"ray.io/node-id": "in(a,b)"}})
    assert asked.selector([Place(ray_node_name(NODES[0]))]) == {"ray.io/node-id": "in(b)"}


def test_the_supply_counts_further_resources_and_whole_tensor_groups(demand_of):
    assert demand_of("cluster.resources.CPU=16").most == 4
    divided = demand_of({"engine": {"name": "fsdp", "tensor_parallel": 4}}, taken={"a": 1})
    assert divided.most == 12 and divided.supply([Place(ray_node_name(NODES[1]), "3")]) == 12


@pytest.mark.parametrize(
    ("layers", "said"),
    [
        (["cluster.labels.rack=1", "cluster.launcher=local"], "cluster.labels needs cluster.launcher=ray"),
        (["cluster.resources.NPU=2"], "cannot name NPU"),
        (["cluster.resources.disk=1", "cluster.workers=2"], "each with cluster.resources={'disk': 1.0}, .* has 0"),
    ],
)
def test_what_cannot_be_honoured_is_refused(demand_of, layers, said):
    with pytest.raises(InputError, match=said):
        demand_of(*layers)


def test_a_secret_in_the_runtime_environment_is_not_stored():
    config = load_config([{"cluster.runtime_env.env_vars": {"HF_TOKEN": "a1b2c3d4e5f6g7h8", "GREETING": "hello"}}])
    stored = redact_all(config.plain())["cluster"]["runtime_env"]["env_vars"]
    assert stored == {"HF_TOKEN": "(not stored)", "GREETING": "hello"}
