"""What raynpu uses of Ray beyond its public interface. Each test fails when Ray changes one such thing."""

import ast
import dataclasses
import inspect
import random

import pytest

from raynpu.cluster.ray import agent, private
from tests.runs import ROOT

PRIVATE_MODULES = ("_private", "_internal", "experimental", "autoscaler", ".v2", "_raylet")


def parameters(function):
    return list(inspect.signature(function).parameters)


def test_no_other_file_imports_what_is_private():
    found = set()
    for file in (ROOT / "raynpu").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
                if any(name.startswith("ray.") and any(part in name for part in PRIVATE_MODULES) for name in names):
                    found.add(file.relative_to(ROOT).as_posix())
    assert found == {"raynpu/cluster/ray/private.py"}


def test_the_trainer_still_has_what_raynpu_overrides():
    from ray.train.v2._internal.execution.callback import ControllerCallback
    from ray.train.v2._internal.execution.controller import TrainController
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy

    (base,) = private.trainer_class().__bases__
    fit, callbacks = inspect.getsource(base.fit), inspect.getsource(base._create_default_callbacks)
    assert (
        "_initialize_and_run_controller(" in fit and "scaling_policy=" in fit and "_create_default_callbacks()" in fit
    )
    assert "PlacementGroupCleanerCallback(" in callbacks and "DatasetsCallback(" in callbacks
    assert "self._maybe_send_resource_request()" in inspect.getsource(FixedScalingPolicy)
    for owner in (ControllerCallback, FixedScalingPolicy):
        assert parameters(owner.after_controller_start) == ["self", "train_run_context"]
    assert parameters(TrainController.abort) == ["self"]


def test_a_worker_group_still_tells_its_placement_and_errors():
    from ray.train.v2._internal.execution.worker_group import ActorMetadata, Worker, WorkerGroup, WorkerGroupPollStatus

    assert parameters(WorkerGroup.get_workers) == parameters(WorkerGroup.get_latest_poll_status) == ["self"]
    assert "metadata" in {field.name for field in dataclasses.fields(Worker)}
    assert {"node_id", "accelerator_ids"} <= {field.name for field in dataclasses.fields(ActorMetadata)}
    assert WorkerGroupPollStatus({}).errors == {}


def test_the_cluster_still_tells_of_drains_and_its_autoscaler():
    from ray.autoscaler.v2.schema import ClusterStatus, NodeInfo

    assert parameters(private.state.state.get_draining_nodes) == []
    assert parameters(private.get_cluster_status)[0] == "gcs_address" and private.ray_constants.DEBUG_AUTOSCALING_STATUS
    assert {"active_nodes", "idle_nodes"} <= {field.name for field in dataclasses.fields(ClusterStatus)}
    assert "ray_node_type_name" in {field.name for field in dataclasses.fields(NodeInfo)}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_ray_still_has_the_switch_for_loopback_and_the_readers_buffer():
    import ray.data

    assert "ENABLE_RAY_CLUSTER" in inspect.getsource(ray._private.services)
    assert hasattr(ray.data.DataContext(), "_max_num_blocks_in_streaming_gen_buffer")


@pytest.mark.parametrize("seed", range(3))
def test_an_agent_passes_orders_on_in_their_order_however_ray_delivers_them(monkeypatch, seed):
    class Spawner(list):
        send = list.append

    monkeypatch.setattr(agent, "RankSpawner", lambda *_: Spawner())
    actor = agent.Agent("cpu", {})
    for number in random.Random(seed).sample(range(20), 20):
        actor.deliver(number, bytes([number]))
    assert actor._spawner == [bytes([number]) for number in range(20)]


def test_a_nodes_own_interface_and_superpod_win_over_the_drivers():
    names = ["HCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_LOGIC_SUPERPOD_ID"]
    of_driver = dict.fromkeys([*names, "HCCL_EXEC_TIMEOUT"], "driver")
    assert agent.rank_environment({}, of_driver) == of_driver
    merged = agent.rank_environment(dict.fromkeys(of_driver, "node"), of_driver)
    assert merged == dict.fromkeys(names, "node") | {"HCCL_EXEC_TIMEOUT": "driver"}
