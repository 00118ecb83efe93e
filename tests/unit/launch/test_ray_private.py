"""What raynpu uses of Ray beyond its public interface. Each test fails when Ray changes one such thing."""

import ast
import dataclasses
import inspect

import pytest

from raynpu.launch.ray import private, variables
from tests.support.runs import ROOT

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
    assert found == {"raynpu/launch/ray/private.py"}


def test_the_trainer_still_has_what_raynpu_overrides():
    callback, trainer = private.ray_train_classes()
    (base,) = trainer.__bases__
    callbacks = inspect.getsource(base._create_default_callbacks)
    assert "PlacementGroupCleanerCallback(" in callbacks and "DatasetsCallback(" in callbacks
    assert parameters(callback.on_controller_start_worker_group) == ["self", "scaling_config", "num_workers"]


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


def test_a_nodes_own_interface_and_superpod_win_over_the_drivers():
    names = ["HCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_LOGIC_SUPERPOD_ID"]
    of_driver = dict.fromkeys([*names, "HCCL_EXEC_TIMEOUT"], "driver")
    assert variables.rank_environment({}, of_driver) == of_driver
    merged = variables.rank_environment(dict.fromkeys(of_driver, "node"), of_driver)
    assert merged == dict.fromkeys(names, "node") | {"HCCL_EXEC_TIMEOUT": "driver"}
