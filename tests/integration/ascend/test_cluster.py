"""Ray clusters whose NPUs are emulated: placement, sharing, lost workers and doctor."""

import json
import os
import re
import shutil
import sys
from contextlib import closing

import pytest

from raynpu.accelerators.npu.ports import PortClaim
from raynpu.checkpoint.snapshots.segments import SegmentFolder
from raynpu.launch.placement import WorkerPlacement, rank_infos
from tests import emulator
from tests.support.ascend import own_trainer
from tests.support.runs import (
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
from tests.support.services import RayCluster, actors_beside, free_port, keeper_beside, lose_node_of, npus
from tests.unit.engines.test_scaling import fsdp, lm

# Another job holds one chip of each node, and then only one of the first.
BESIDE_ANOTHER_JOB = """
import sys, pytest, ray, raynpu
ray.init()
held = [ray.util.placement_group([{"NPU": 1}], bundle_label_selector=[{"rack": rack}]) for rack in "ab"]
ray.get([group.ready() for group in held])
with pytest.raises(raynpu.RunFailed, match="needs 2 NPU in groups of engine.tensor_parallel=2 .* 0 are free"):
    raynpu.train(*sys.argv[1:], "cluster.wait_timeout_s=2", "run.name=split")
ray.util.remove_placement_group(held[1])
raynpu.train(*sys.argv[1:])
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
        with RayCluster("--num-cpus=0", metrics=True) as cluster:
            cluster.faults = tmp_path_factory.mktemp("faults")
            tools = tmp_path_factory.mktemp("tools")
            (tools / "npu-smi").write_text(f"#!/bin/sh\nexec cat {cluster.faults}/npu-smi$2\n")
            (tools / "npu-smi").chmod(0o755)
            for rack, mask in (("a", "8,9"), ("b", "10,11")):
                node_only = {"ASCEND_RT_VISIBLE_DEVICES": mask, "EMULATED_NPU_STATE": str(cluster.faults)}
                node_only["HCCL_LOGIC_SUPERPOD_ID"] = "own"
                node_only["PATH"] = f"{tools}:{cluster.env['PATH']}"
                cluster.add_node(*npus(2), f"--labels=rack={rack}", env=emulator.environment(devices=16) | node_only)
            yield cluster

    @pytest.mark.thorough
    def test_a_users_own_trainer_has_its_chips_and_follows_one_plain_process(self, cluster, tmp_path):
        """The nodes share an address, where another job holds a block of ports. Each example is interrupted once."""
        with closing(PortClaim("127.0.0.1")) as other_job:
            taken = other_job.take(0)
            cluster.python("from tests.support.ascend.own_trainer import drive; drive()", str(tmp_path))
        losses, weights = own_trainer.reference()
        for example, attempts in (("ddp", 2), ("deepspeed", 1)):
            workers = own_trainer.lines(tmp_path / example / "workers")
            assert len(workers) == 4 * attempts and len({worker["node"] for worker in workers}) == 2
            for attempt in (workers[first : first + 4] for first in range(0, len(workers), 4)):
                own_trainer.assert_each_has_its_own_chip(attempt)
                own_trainer.assert_variables_are_set(attempt, taken)
            reports = own_trainer.lines(tmp_path / example / "reports")
            assert [report["epoch"] for report in reports].count(0) == 1, "it began again instead of resuming"
            assert {report["epoch"]: report["loss"] for report in reports} == pytest.approx(losses, abs=1e-5)
            assert largest_difference(own_trainer.final_weights(tmp_path / example), weights) < 1e-5
        assert "HcclConfig needs one NPU for each worker" in (tmp_path / "without-npus").read_text()
        assert "counted before HcclConfig shared them" in (tmp_path / "counted-early").read_text()

    @pytest.mark.thorough
    def test_each_rank_is_a_ray_train_worker_that_ray_accounts_for(self, cluster, train, tmp_path, shared_data):
        def scraped(name):
            text = cluster.read(cluster.metrics)
            return re.findall(rf'^ray_raynpu_{name}{{(.*run="run".*)}} (\S+)$', text, re.MULTILINE)

        def seen(rank):
            return json.loads((tmp_path / f"seen{rank}").read_text())

        shutil.copy(shared_data / "configs/npu-smi/910C_16chip_24.1.rc3.3.txt", cluster.faults / "npu-smi")
        options = [TOY, {"schedule.name": "constant", "eval.every": 4}]
        shared = {"labels": {"rack": "!c"}, "resources": {"CPU": 0.5}, "runtime_env": {"env_vars": {"GREETING": "hi"}}}
        own = {"train.steps": 10_000, "data.step_s": 0.3, "checkpoint": {"every": 4, "keep": None}, "cluster": shared}
        settings = on_npus(tmp_path, {**TOY, "task": "tests.support.ascend.ray_probe:Probe"}, options[1], own)
        script = "from tests.support.ascend.ray_probe import train_beside_own_placement_group as main; main()"
        run = Run(tmp_path / "run")
        with background([sys.executable, "-c", script, run.folder, *settings], tmp_path / "log", cluster.env) as job:
            wait_until(lambda: run.last_step > 8 and len(seen(0)["reported"]) >= 2, "two reports", job)
            titles = [sorted(actors_beside(run.worker_pid(rank)).values()) for rank in (0, 2)]
            chips = wait_until(lambda: len(found := scraped("npu_temperature_celsius")) == 4 and found, "metrics", job)
            ((_, step),), ((_, loss),), ((_, goodput),) = map(scraped, ("step", "loss", "goodput"))
            job.terminate()
            assert job.wait(120) == 130, (tmp_path / "log").read_text()
        (cluster.faults / "npu-smi").unlink()
        started = run.events("worker_started")
        assert all((seen(e["rank"])["rank"], seen(e["rank"])["pid"]) == (e["rank"], e["pid"]) for e in started)
        assert "RayTrainWorker" in seen(3)["actor"] and seen(3)["greeting"] == "hi"
        assert seen(3)["resources"] == {"NPU": 1, "CPU": 0.5}
        for on_node in titles:
            assert [title.partition(".")[0] for title in on_node] == ["ray::Keeper", *["ray::RayTrainWorker"] * 2]
        devices = {"8": "npu:0", "9": "npu:1", "10": "npu:0", "11": "npu:1"}
        assert {event["device_id"]: event["device"] for event in started} == devices
        reported = seen(0)["reported"]
        assert [path for path, _ in reported] == [str(run.checkpoint(4 * n)) for n in range(1, len(reported) + 1)]
        assert reported[1][1]["val/loss"] == run.curve("val/loss")[8] and reported[1][1]["train/loss"] == run.curve()[8]
        assert seen(0)["manifest"] == reported[-1][1]["step"] and not list(run.folder.glob(".valid*"))
        assert {re.search(r'chip="(\d+)"', labels)[1] for labels, _ in chips} == devices.keys()
        assert float(step) in run.curve() and float(loss) in run.curve().values() and 0 < float(goodput) < 1
        assert largest_difference(run.curve(), train(*options, {"train.steps": run.last_step}).curve()) < 1e-4

    @pytest.mark.thorough
    def test_a_tensor_parallel_group_waits_for_room_on_one_node(self, cluster, tmp_path):
        elastic = {"cluster.workers": [2, 4], "train.steps": 1, "eval.enabled": False}
        cluster.python(BESIDE_ANOTHER_JOB, *on_npus(tmp_path, *lm("llama"), fsdp(tensor_parallel=2), elastic))
        assert sorted(event["device_id"] for event in Run(tmp_path / "run").events("worker_started")) == ["10", "11"]

    @pytest.mark.thorough
    def test_a_run_outlives_a_keeper_and_a_bad_chip_which_the_next_job_knows(self, cluster, train, tmp_path):
        def after(accident):
            earlier = len(run.events("resumed"))
            reached = run.last_step
            accident()
            resumed = wait_until(lambda: run.events("resumed")[earlier:], "the restart", job)[0]
            wait_until(lambda: run.last_step > reached + 10, "more steps", job)
            assert resumed["step"] >= reached - 2 * 3 and resumed["source"] == "memory"

        options = [TOY, {"schedule.name": "constant", "checkpoint.every": 0, "eval.enabled": False}]
        own = {"cluster.workers": 1, "cluster.labels.rack": "a", "train.steps": 10_000, "data.step_s": 0.05}
        command = raynpu_command("train", *on_npus(tmp_path, *options, own, "recovery.snapshot_every=3"))
        run = Run(tmp_path / "run")
        fault = cluster.faults / "EMULATED_NPU_BROKEN_DEVICE"
        with background(command, tmp_path / "log", cluster.env) as job:
            wait_until(lambda: run.last_step > 10, "some steps", job)
            after(lambda: keeper_beside(run.worker_pid(0)).kill())
            fault.write_text(bad := run.events("worker_started")[-1]["device_id"])
            (excluded,) = wait_until(lambda: run.events("excluded"), "the exclusion", job)
            folders = [folder for node in (cluster.head, *cluster.nodes) for folder in segment_folders(node.pid)]
            job.terminate()
            assert job.wait(120) == 130
        fault.unlink()
        assert excluded["device"] == bad and len(folders) == 2 and not any(folder.exists() for folder in folders)
        assert run.events("worker_started")[-1]["device_id"] in {"8", "9"} - {bad}
        assert "The actor died" in run.events("failure")[0]["text"]
        assert largest_difference(run.curve(), train(*options, {"train.steps": run.last_step}).curve()) < 1e-4
        # Its storage is another.
        done = run_raynpu("train", *on_npus(tmp_path / "other", TOY, "cluster.workers=4"), env=cluster.env)
        assert done.returncode == 2 and f"device {bad} of node {excluded['node']}: It failed there" in done.stderr
        checks = json.loads(run_raynpu("doctor", "mlflow.enabled=false", "--json", env=cluster.env).stdout)["checks"]
        assert [(check["node"], check["status"]) for check in checks if check["name"] == "bad device"] == [
            (excluded["node"], "ok")
        ], checks

    @pytest.mark.thorough
    def test_the_drivers_variables_reach_the_ranks_and_a_node_that_goes_in_mid_save_costs_no_step(
        self, cluster, tmp_path
    ):
        stalls = {"data.faults": [{"kind": "slow_disk", "once": str(tmp_path / "stalled")}], "checkpoint.every": 0}
        own = {"cluster.workers": 2, "train.steps": 10_000, "data.step_s": 0.05, "recovery.snapshot_every": 1000}
        run = Run(tmp_path / "run")
        env = cluster.env | {"HCCL_EXEC_TIMEOUT": "900", "ASCEND_RT_VISIBLE_DEVICES": "0"}
        env["HCCL_LOGIC_SUPERPOD_ID"] = "the driver's"
        command = raynpu_command("train", *on_npus(tmp_path, TOY, own, stalls), f"data.environment_to={tmp_path}/env")
        with background(command, tmp_path / "log", env) as job:
            wait_until(lambda: run.last_step > 3, "some steps", job)
            ranks = [json.loads((tmp_path / f"env{rank}").read_text()) for rank in (0, 1)]
            node = run.events("worker_started")[0]["node"]
            cluster.drain(node.partition("/")[2])
            (copies,) = segment_folders(cluster.head.pid)
            wait_until(lambda: len(SegmentFolder(copies.name).segments()) == 2, "the copies on the head", job)
            lose_node_of(run.worker_pid(0))
            (resumed,) = wait_until(lambda: run.events("resumed"), "the restart", job)
            wait_until(lambda: run.last_step > resumed["step"], "steps on the other node", job)
            job.terminate()
            assert job.wait(120) == 130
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
