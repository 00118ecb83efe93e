"""Ray's real autoscaler, on its provider of fake nodes. It rereads its config, which is how nodes come and go."""

import json

import pytest

from tests import emulator
from tests.support.runs import (
    TOY,
    Run,
    background,
    largest_difference,
    raynpu_command,
    run_raynpu,
    stored_in,
    wait_until,
)
from tests.support.services import RayCluster

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

OPTIONS = [TOY, {"schedule.name": "constant", "checkpoint.every": 5, "eval.enabled": False, "engine.precision": "fp32"}]


def allow(nodes, folder):
    types = {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "ascend": {
            "resources": {"CPU": 1, "NPU": 1, "object_store_memory": 10**8},
            "node_config": {},
            "max_workers": nodes,
        },
    }
    provider = {"type": "fake_multinode", "use_node_id_as_ip": True, "disable_node_updaters": True}
    config = {
        "cluster_name": "fake",
        "provider": provider | {"disable_launch_config_check": True},
        "available_node_types": types,
        "head_node_type": "ray.head.default",
        "max_workers": nodes,
        "upscaling_speed": 10,
        "idle_timeout_minutes": 10,
        **{name: {} for name in ("auth", "docker", "file_mounts")},
        **{f"{name}_commands": [] for name in ("initialization", "setup", "head_setup", "worker_setup")},
        **{name: [] for name in ("head_start_ray_commands", "worker_start_ray_commands", "cluster_synced_files")},
        "file_mounts_sync_continuously": False,
    }
    (folder / "draft").write_text(json.dumps(config))
    (folder / "draft").replace(folder / "autoscaler.json")


@pytest.fixture
def cluster(tmp_path):
    """A head without cores or devices, which may have no other node yet."""
    allow(0, tmp_path)
    env = emulator.environment() | {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    # The provider's nodes look for the head on this port.
    with RayCluster("--num-cpus=0", f"--autoscaling-config={tmp_path}/autoscaler.json", env=env, port=6379) as head:
        yield head


def test_a_run_grows_and_shrinks_with_the_autoscaler(cluster, train, tmp_path):
    def sizes():
        return [event["workers"] for event in run.events("worker_started") if event["rank"] == 0]

    def train_on(workers):
        wait_until(lambda: sizes()[-1:] == [workers], f"{workers} workers", job)
        reached = run.last_step
        wait_until(lambda: run.last_step > reached + 8, "some steps", job)

    elastic = {
        "cluster": {"device": "npu", "workers": [1, 3], "resize_every_s": 5},
        "data.step_s": 0.3,
        "train.steps": 9999,
    }
    command = raynpu_command("train", *stored_in(tmp_path, *OPTIONS, elastic))
    run = Run(tmp_path / "run")
    with background(command, tmp_path / "log", cluster.env) as job:
        (waiting, *_) = wait_until(lambda: run.events("waiting"), "the wait for nodes", job)
        for nodes in (1, 3, 2):
            allow(nodes, tmp_path)
            train_on(nodes)
        job.terminate()
        assert job.wait(120) == 130
    assert "needs 1 NPU; the cluster has 0" in waiting["text"] and sizes()[0] == 1 and 3 in sizes()
    planned = run.events("restarting")[0]
    assert "size has changed" in planned["text"] and run.events("resumed")[0]["step"] == planned["step"]
    fixed = train(*OPTIONS, {"train.steps": run.last_step})
    assert largest_difference(run.curve(), fixed.curve()) < 1e-4


def test_the_autoscaler_brings_a_node_for_prepare_and_another_for_a_bad_one(cluster, tmp_path):
    allow(1, tmp_path)
    (text := tmp_path / "text.jsonl").write_text('{"text": "abc"}\n' * 1_000_000)
    prepared = run_raynpu("prepare", text, "--output", tmp_path / "tokens", "--tokenizer=bytes", env=cluster.env)
    assert prepared.returncode == 0 and "Waiting for the autoscaler" in prepared.stdout + prepared.stderr, prepared
    assert (tmp_path / "tokens.bin").read_bytes().replace(b"\0", b"") == b"abc" * 1_000_000

    twice = [{"kind": "raise", "once": str(tmp_path / name)} for name in ("first", "second")]
    options = {"cluster": {"device": "npu", "workers": 1}, "data.faults": twice}
    command = raynpu_command("train", *stored_in(tmp_path, *OPTIONS, options))
    run = Run(tmp_path / "run")
    with background(command, tmp_path / "log", cluster.env) as job:
        # With another node there, Ray Train could restart the worker on that.
        wait_until(lambda: run.events("suspected"), "the suspicion", job)
        allow(2, tmp_path)
        assert job.wait(300) == 0, (tmp_path / "log").read_text()
    bad, again, brought = (event["node"] for event in run.events("worker_started"))
    assert bad == again != brought and [event["node"] for event in run.events("excluded")] == [bad]
