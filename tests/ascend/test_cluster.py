"""Ray clusters whose NPUs are emulated: placement, the engines, lost workers and doctor."""

import json
import os

import psutil
import pytest

from raynpu.cluster.placement import WorkerPlacement, rank_infos
from tests import emulator
from tests.lm import layouts
from tests.runs import (
    ENGINES,
    TOY,
    Run,
    background,
    largest_difference,
    raynpu_command,
    run_raynpu,
    segment_folders,
    stored_in,
    wait_until,
)
from tests.segmentation.common import SMALL
from tests.services import RayCluster, free_port, npus
from tests.test_scaling import fsdp, lm, offloaded

# One connection serves several jobs, as in a notebook.
SEVERAL_JOBS = """
import json, sys, ray, raynpu
ray.init()
for job in json.loads(sys.argv[1]):
    raynpu.train(*job)
assert "deepspeed" not in sys.modules and "torch_npu" not in sys.modules
"""
# The same workers serve several jobs, as in the acceptance test. That spares each job their start.
ON_THE_SAME_WORKERS = """
import json, sys, time
from raynpu import api
from raynpu.driver.job import run_job
configs = [api.training_config(job) for job in json.loads(sys.argv[1])]
with api.open_launcher(configs[0]) as launcher:
    for config in configs:
        run_job(config, launcher, time.monotonic(), keep_devices=True)
assert "deepspeed" not in sys.modules and "torch_npu" not in sys.modules
"""


def on_npus(tmp_path, *layers):
    return stored_in(tmp_path, {"engine.precision": "fp32"}, *layers)


def test_each_nodes_devices_are_shared_in_numeric_order_and_ranks_follow_them():
    placed = [("a", "10"), ("b", "5"), ("a", "8"), ("a", "11"), ("b", "4"), ("a", "9")]
    ranks = rank_infos([WorkerPlacement(node, node, 8, device) for node, device in placed], "npu")
    assert [(info.node, info.device_id) for info in ranks] == sorted(placed, key=lambda pair: (pair[0], int(pair[1])))
    assert [(info.rank, info.local_rank) for info in ranks] == [(0, 0), (1, 1), (2, 2), (3, 3), (4, 0), (5, 1)]
    for info in ranks:
        mask = info.environment["ASCEND_RT_VISIBLE_DEVICES"]
        assert mask == {"a": "8,9,10,11", "b": "4,5"}[info.node] and mask.split(",")[info.local_rank] == info.device_id


@pytest.mark.slow
class TestTwoNodesAndAHeadWithoutNpus:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, tmp_path_factory):
        with RayCluster("--num-cpus=0") as cluster:
            cluster.faults = tmp_path_factory.mktemp("faults")
            for mask in ("8,9", "10,11"):
                node_only = {"ASCEND_RT_VISIBLE_DEVICES": mask, "EMULATED_NPU_NO_AVG": "1"}
                node_only |= {"EMULATED_NPU_STATE": str(cluster.faults), "HCCL_LOGIC_SUPERPOD_ID": "own"}
                cluster.add_node(*npus(2), env=emulator.environment(devices=16) | node_only)
            yield cluster

    @pytest.mark.thorough
    def test_every_engine_continues_one_run_with_each_rank_on_its_own_device(self, cluster, train, tmp_path):
        options = [TOY, {"schedule.name": "constant"}]
        jobs = [on_npus(tmp_path, *options, ENGINES[name], {"train.steps": 3 * n}) for n, name in enumerate(ENGINES, 1)]
        cluster.python(ON_THE_SAME_WORKERS, json.dumps(jobs))
        run, on_cpu = Run(tmp_path / "run"), train(*options, "train.steps=15")
        started = run.events("worker_started")
        assert len(started) == 20 and {event["backend"] for event in started} == {"hccl"}
        assert len({event["node"] for event in started}) == 2
        devices = {"8": "npu:0", "9": "npu:1", "10": "npu:0", "11": "npu:1"}
        assert all({e["device_id"]: e["device"] for e in started[job : job + 4]} == devices for job in range(0, 20, 4))
        assert largest_difference(run.curve(), on_cpu.curve()) < 1e-5
        assert largest_difference(run.tensors(), on_cpu.tensors()) < 1e-5

    @pytest.mark.thorough
    def test_each_axis_follows_one_plain_process(self, cluster, tmp_path):
        options = [*layouts.model("qwen3_moe"), layouts.short_documents(tmp_path), {"eval.max_samples": 2}]
        axes = ("tp", "cp", "ep", "pp")
        jobs = [on_npus(tmp_path, *options, layouts.divided(**{axis: 2}), {"run.name": axis}) for axis in axes]
        jobs[axes.index("ep")].append('callbacks=["tests.lm.layout_callbacks:CountWaits"]')
        cluster.python(ON_THE_SAME_WORKERS, json.dumps(jobs))
        assert Run(tmp_path / "ep").curve("waits_in_a_layer") == {3: 1}
        for axis in axes:
            run = Run(tmp_path / axis)
            assert [event["backend"] for event in run.events("worker_started")] == ["hccl"] * 4
            assert "grouped_linear" in run.events("worker_started")[0]["fused_ops"]
            layouts.assert_follows(run, layouts.reference_of(*options))

    @pytest.mark.thorough
    def test_an_elastic_pipeline_takes_whole_replicas(self, cluster, tmp_path):
        elastic = {"cluster.workers": [2, 4], "train.steps": 1, "eval.enabled": False}
        job = on_npus(tmp_path, *layouts.model("qwen2"), layouts.divided(pp=2), elastic)
        holding_one = "ray.init()\nray.get(ray.util.placement_group([{'NPU': 1}]).ready())"
        cluster.python(SEVERAL_JOBS.replace("ray.init()", holding_one), json.dumps([job]))
        assert [event["workers"] for event in Run(tmp_path / "run").events("worker_started")] == [2, 2]

    @pytest.mark.thorough
    def test_tensor_parallelism_and_offload_continue_one_run(self, cluster, train, tmp_path):
        """The groups and the shards stay within each node, and the two copies exchange gradients."""
        options = [*lm("llama"), {"eval.max_samples": 3}]
        stages = [(fsdp(tensor_parallel=2, shard_over="node"), 4), (offloaded(3, parameters=True), 1)]
        jobs = [
            on_npus(tmp_path, *options, engine, {"train.steps": 2 * n, "cluster.workers": workers})
            for n, (engine, workers) in enumerate(stages, 1)
        ]
        cluster.python(SEVERAL_JOBS, json.dumps(jobs))
        run, on_cpu = Run(tmp_path / "run"), train(*options, "train.steps=4", "eval.every=2")
        assert len({event["node"] for event in run.events("worker_started")[:4]}) == 2
        assert largest_difference(run.curve(), on_cpu.curve()) < 1e-5
        assert largest_difference(run.curve("val/loss"), on_cpu.curve("val/loss")) < 1e-5
        assert largest_difference(run.tensors(), on_cpu.tensors()) < 1e-5

    @pytest.mark.thorough
    def test_segmentation_trains_under_ddp_and_zero_2_and_in_fp16(self, cluster, train, tmp_path):
        options = [SMALL, {"optimizer": {"name": "sgd", "lr": 0.01}, "schedule.name": "constant", "cluster.workers": 2}]
        half = {"engine": {"precision": "fp16", "loss_scale": 128}, "eval": {"enabled": True, "max_samples": 2}}
        stages = [ENGINES["ddp"], ENGINES["zero2"], half]
        jobs = [on_npus(tmp_path, *options, stage, {"train.steps": steps}) for steps, stage in enumerate(stages, 1)]
        cluster.python(ON_THE_SAME_WORKERS, json.dumps(jobs))
        run, on_cpu = Run(tmp_path / "run"), train(*options)
        assert largest_difference(run.weights(2), train(*options, "train.steps=2", name="two").weights()) < 1e-5
        assert run.curve()[3] == pytest.approx(on_cpu.curve()[3], abs=5e-3) and not run.curve("train/skipped")
        assert run.curve("train/loss_scale") == {3: 128} and 3 in run.curve("val/miou")

    @pytest.mark.thorough
    def test_a_run_outlives_its_agent_a_ray_worker_and_a_bad_chip(self, cluster, train, tmp_path):
        """It has three of the four chips, so the bad one's node keeps working with its other chip."""

        def after(accident):
            earlier, reached = len(run.events("resumed")), run.last_step
            accident()
            resumed = wait_until(lambda: run.events("resumed")[earlier:], "the restart", job)[0]
            wait_until(lambda: run.last_step > reached + 10, "more steps", job)
            assert resumed["step"] >= reached - 2 * 3

        def break_chip():
            (cluster.faults / "EMULATED_NPU_BROKEN_DEVICE").write_text(run.events("worker_started")[-1]["device_id"])

        def ray_worker():
            (raylet,) = (parent for parent in psutil.Process(run.worker_pid(0)).parents() if parent.name() == "raylet")
            return next(child for child in raylet.children() if "RayTrainWorker" in child.cmdline()[0])

        options = [TOY, {"schedule.name": "constant", "checkpoint.every": 0, "eval.enabled": False}]
        own = {"cluster.workers": 3, "train.steps": 10_000, "data.step_s": 0.05, "recovery.snapshot_every": 3}
        command, run = raynpu_command("train", *on_npus(tmp_path, *options, own)), Run(tmp_path / "run")
        with background(command, tmp_path / "log", cluster.env) as job:
            wait_until(lambda: run.last_step > 10, "some steps", job)
            after(lambda: psutil.Process(run.worker_pid(0)).parent().parent().kill())
            after(lambda: ray_worker().kill())
            after(break_chip)
            (excluded,) = wait_until(lambda: run.events("excluded"), "the exclusion", job)
            folders = [folder for node in cluster.nodes for folder in segment_folders(node.pid)]
            job.terminate()
            assert job.wait(120) == 130
        bad = (cluster.faults / "EMULATED_NPU_BROKEN_DEVICE").read_text()
        (cluster.faults / "EMULATED_NPU_BROKEN_DEVICE").unlink()
        assert excluded["device"] == bad and len(folders) == 2 and not any(folder.exists() for folder in folders)
        assert {e["device_id"] for e in run.events("worker_started")[-3:]} == {"8", "9", "10", "11"} - {bad}
        assert [event["source"] for event in run.events("resumed")[:2]] == ["memory", "memory"]
        assert "The actor died" in run.events("failure")[1]["text"]
        assert largest_difference(run.curve(), train(*options, {"train.steps": run.last_step}).curve()) < 1e-4

    @pytest.mark.thorough
    def test_the_drivers_variables_reach_the_ranks_and_a_drained_node_is_left_with_a_checkpoint(
        self, cluster, tmp_path
    ):
        options = on_npus(tmp_path, TOY, {"cluster.workers": 2, "train.steps": 10_000, "data.step_s": 0.05})
        run, env = Run(tmp_path / "run"), cluster.env | {"HCCL_EXEC_TIMEOUT": "900", "ASCEND_RT_VISIBLE_DEVICES": "0"}
        env["HCCL_LOGIC_SUPERPOD_ID"] = "the driver's"
        command = raynpu_command("train", *options, "recovery.max_failures=0", f"data.environment_to={tmp_path}/env")
        with background(command, tmp_path / "log", env) as job:
            wait_until(lambda: run.last_step > 3, "some steps", job)
            ranks = [json.loads((tmp_path / f"env{rank}").read_text()) for rank in (0, 1)]
            node = run.events("worker_started")[0]["node"]
            cluster.drain(node.partition("/")[2])
            (resumed,) = wait_until(lambda: run.events("resumed"), "the restart", job)
            wait_until(lambda: run.last_step > resumed["step"], "steps on the other node", job)
        assert node not in {event["node"] for event in run.events("worker_started")[2:]}
        steps = [row["step"] for row in run.lines("metrics.jsonl") if "train/loss" in row]
        assert steps == list(range(1, len(steps) + 1)), "a step was lost or repeated"
        hccl = [{name: value for name, value in env.items() if name.startswith("HCCL_")} for env in ranks]
        assert hccl[0] == hccl[1] and int(hccl[0]["HCCL_CONNECT_TIMEOUT"]) < int(hccl[0]["HCCL_EXEC_TIMEOUT"]) == 900
        assert hccl[0]["HCCL_LOGIC_SUPERPOD_ID"] == "own"
        assert "HCCL_HOST_SOCKET_PORT_RANGE" in hccl[0] and ranks[0]["ASCEND_RT_VISIBLE_DEVICES"] in ("8,9", "10,11")


@pytest.mark.slow
@pytest.mark.thorough
class TestANodeThatDiffers:
    """Its storage folder is its own, and it has another transformers, an npu-smi and an hccn.conf."""

    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("differs")

    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, folder, shared_data):
        (folder / "storage").mkdir()
        (folder / "transformers-4.0.0.dist-info").mkdir()
        (folder / "transformers-4.0.0.dist-info/METADATA").write_text("Name: transformers\nVersion: 4.0.0\n")
        saved = shared_data / "configs/npu-smi/910A_8npu_22.0.3.1"
        (folder / "npu-smi").write_text(f'#!/bin/sh\n[ "$2" = -m ] && exec cat {saved}_info-m.txt\ncat {saved}.txt\n')
        (folder / "npu-smi").chmod(0o755)
        env = emulator.environment()
        env |= {"PYTHONPATH": f"{folder}:{env['PYTHONPATH']}", "ASCEND_RT_VISIBLE_DEVICES": "2,3"}
        private = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"']
        if os.spawnvp(os.P_WAIT, private[0], [*private, str(folder / "storage"), "true"]):
            pytest.skip("mount namespaces are not available")
        with RayCluster("--num-cpus=0") as cluster:
            path = {"PATH": f"{folder}:{cluster.env['PATH']}"}
            cluster.add_node(*npus(2), env=env | path, prefix=[*private, folder / "storage"])
            yield cluster

    def test_storage_that_it_does_not_share_is_refused_at_the_start(self, cluster, folder):
        done = run_raynpu("train", *on_npus(folder / "storage", TOY, {"cluster.workers": 1}), env=cluster.env)
        assert done.returncode == 2 and "is not shared: node " in done.stderr and "Traceback" not in done.stderr
        assert not list((folder / "storage").iterdir())

    def test_doctor_names_it(self, cluster, folder):
        dead = f"mlflow.uri=http://127.0.0.1:{free_port()}"
        done = run_raynpu("doctor", f"run.storage={folder}/storage", dead, "--json", env=cluster.env)
        checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
        node = checks["chip health"]["node"]
        assert done.returncode == 1 and checks["ascend"]["node"] != node
        assert checks["storage"]["status"] == "fail" and f"not seen on {node}" in checks["storage"]["detail"]
        assert f"4.0.0 on {node}" in checks["versions"]["detail"] and checks["mlflow"]["status"] == "fail"
        assert checks["devices open"]["detail"] == "each of 2 gives the right product"
        assert all(check["fix"] for check in checks.values() if check["status"] != "ok")

    def test_a_rank_table_is_written_from_its_files(self, cluster, shared_data):
        done = run_raynpu("rank-table", f"--hccn={shared_data}/configs/hccn/hccn_8npu.conf", env=cluster.env)
        (server,) = json.loads(done.stdout)["server_list"]
        addresses = dict(line.split("=") for line in (shared_data / "configs/hccn/hccn_8npu.conf").read_text().split())
        expected = [
            {"device_id": str(2 + rank), "device_ip": addresses[f"address_{2 + rank}"], "rank_id": str(rank)}
            for rank in (0, 1)
        ]
        assert server["device"] == expected
