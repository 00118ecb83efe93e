"""Puts one seeded run through many faults on emulated NPUs, and compares it with an undisturbed one.

Needs the `dev` extra. It starts its own Ray cluster, with Ray's memory monitor on, and an MLflow server, on loopback.
"""

import argparse
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

# As a script, this file does not have the repository on its path.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests import emulator
from tests.support import services
from tests.support.runs import (
    ROOT,
    Run,
    background,
    kill_tree,
    largest_difference,
    overrides,
    raynpu_command,
    run_raynpu,
    segment_folders,
    wait_until,
)

SHORT = ["kill", "kill_in_save", "freeze", "truncate_shard", "lose_snapshots", "mlflow_outage", "lose_node"]
FULL = {
    "kill": 33,
    "kill_in_save": 14,
    "lose_snapshots": 12,
    "damage_snapshots": 10,
    "truncate_shard": 8,
    "freeze": 5,
    "mlflow_outage": 3,
    "lose_node": 3,
    "bad_node": 3,
    "wrong_chip": 3,
    "kill_keeper": 2,
    "kill_coordinator": 1,
    "kill_controller": 1,
    "kill_driver": 2,
}
SNAPSHOT_EVERY = 4
CHECKPOINT_EVERY = 25
TASKS = {
    "lm": {
        "model.config": {"hidden_size": 128, "num_hidden_layers": 2, "hidden_dropout": 0.1},
        "data": {"train": "builtin://python-docs", "seq_len": 16},
    },
    # Its restarts import no transformers, which is most of the time that the language model's faults take.
    "toy": {"task": "tests.toy:ToyTask", "model": {"width": 4096, "dropout": 0.1}, "data.step_s": 0.02},
}
RECIPE = {
    "train.batch_size": 4,
    "schedule.name": "constant",
    "eval.enabled": False,
    "log.every": 1,
    "cluster": {"workers": 2, "device": "npu"},
    "engine.precision": "fp32",
    "recovery": {"hang_timeout_s": 5, "snapshot_every": SNAPSHOT_EVERY, "verify_every": 2 * CHECKPOINT_EVERY},
}


class Chaos(ExitStack):
    def __init__(self, folder, seed, engine, task):
        super().__init__()
        self.folder = folder
        self.random = random.Random(seed)
        self.run = Run(folder / "chaos")
        self.recipe = overrides(TASKS[task], RECIPE, {"run.storage": str(folder), "engine.name": engine})
        self.lost_with_a_node = []
        self.folders = set()
        self.excluded_rightly = 0

    def start(self):
        port = services.free_port()
        self.uri = f"http://127.0.0.1:{port}"
        self.server = self.enter_context(services.mlflow_server(self.folder, port))
        self.cluster = self.enter_context(services.RayCluster("--num-cpus=0", env={"PYTHONPATH": str(ROOT)}))
        for _ in range(2):
            self.add_node()
        self.submit(10**6)

    def add_node(self):
        """Each has one core, so a rank has one thread wherever it lands."""
        state = {"EMULATED_NPU_STATE": tempfile.mkdtemp(dir=self.folder), "EMULATED_NPU_DRIFT": "0.01"}
        self.cluster.add_node(*services.npus(1), env=emulator.environment(1) | state)

    def segment_folders(self):
        return [folder for node in self.cluster.nodes for folder in segment_folders(node.pid)]

    def submit(self, steps):
        options = [
            "run.name=chaos",
            f"mlflow.uri={self.uri}",
            f"checkpoint.every={CHECKPOINT_EVERY}",
            f"train.steps={steps}",
        ]
        command = raynpu_command("train", *self.recipe, *options)
        self.job = self.enter_context(background(command, self.folder / "job.log", self.cluster.env))

    def wait(self, condition, what):
        # Reading the journals more often would take the cores from the job.
        return wait_until(lambda: time.sleep(0.2) or condition(), what, self.job)

    def let_train(self, steps):
        rows = len(self.run.lines("metrics.jsonl"))
        self.wait(lambda: len(self.run.lines("metrics.jsonl")) >= rows + steps, "more steps")

    def inject(self, fault):
        self.wait(self.run.checkpoints, "a checkpoint")
        self.let_train(self.random.randint(12, 25))
        time.sleep(self.random.random() / 10)
        self.folders.update(self.segment_folders())
        restarts = len(self.run.events("resumed"))
        if getattr(self, fault)(self.run.worker_pid(self.random.randrange(2))) == "no restart":
            return
        resumed = self.wait(lambda: self.run.events("resumed")[restarts:], f"the recovery from {fault}")[0]
        if fault == "lose_node":
            reached = [row["step"] for row in self.run.lines("metrics.jsonl") if row["time"] < resumed["time"]][-1]
            self.lost_with_a_node.append(reached - resumed["step"])

    def kill(self, pid):
        os.kill(pid, signal.SIGKILL)

    def freeze(self, pid):
        os.kill(pid, signal.SIGSTOP)

    def kill_in_save(self, pid):
        checkpoints = self.run.folder / "checkpoints"
        known = set(checkpoints.iterdir())
        while not [new for new in set(checkpoints.iterdir()) - known if not (new / "manifest.json").exists()]:
            assert self.job.poll() is None
            time.sleep(0.001)
        self.kill(pid)

    def truncate_shard(self, pid):
        self.wait(lambda: len(self.run.checkpoints()) > 1, "two checkpoints")
        self.freeze(pid)
        time.sleep(1)
        shard = self.random.choice(sorted(self.run.checkpoint().glob("*.safetensors")))
        os.truncate(shard, shard.stat().st_size // 2)
        self.kill(pid)

    def lose_snapshots(self, pid):
        """On both nodes, or on one, whose copies on the other are then enough."""
        self.freeze(pid)
        time.sleep(0.3)
        for folder in self.random.sample(self.segment_folders(), self.random.choice([1, 2])):
            shutil.rmtree(folder, ignore_errors=True)
        self.kill(pid)

    def damage_snapshots(self, pid):
        self.freeze(pid)
        time.sleep(0.3)
        for folder in self.random.sample(self.segment_folders(), self.random.choice([1, 2])):
            for segment in folder.iterdir():
                with segment.open("r+b") as file:
                    file.seek(segment.stat().st_size // 2)
                    file.write(b"damaged!")
        self.kill(pid)

    def mlflow_outage(self, pid):
        with services.suspended(self.server.pid):
            self.let_train(60)
        return "no restart"

    def lose_node(self, pid):
        services.lose_node_of(pid)
        self.add_node()

    def bad_node(self, pid):
        """Its only chip fails every step from now on. The node stays up until the run has excluded it or moved away."""
        self.add_node()
        rank = psutil.Process(pid)
        excluded = len(self.run.events("excluded"))
        node = next(event["node"] for event in self.run.events("worker_started")[::-1] if event["pid"] == pid)
        raylet = services.raylet_of(pid)
        Path(rank.environ()["EMULATED_NPU_STATE"], "EMULATED_NPU_BROKEN_DEVICE").write_text("0")
        step = self.run.last_step
        self.wait(lambda: self.run.last_step > step + 12, "steps without the bad node")
        # After one failure Ray Train may happen to choose the spare node, and then nothing proves the chip bad.
        assert [event["node"] for event in self.run.events("excluded")[excluded:]] in ([node], [])
        self.excluded_rightly += len(self.run.events("excluded")) - excluded
        kill_tree(raylet.pid)
        return "no restart"

    def wrong_chip(self, pid):
        """Its products are 1% off from now on. The node stays up until the run has excluded it and gone on."""
        self.add_node()
        node = next(event["node"] for event in self.run.events("worker_started")[::-1] if event["pid"] == pid)
        raylet = services.raylet_of(pid)
        excluded = len(self.run.events("excluded"))
        resumed = len(self.run.events("resumed"))
        Path(psutil.Process(pid).environ()["EMULATED_NPU_STATE"], "EMULATED_NPU_DRIFTING_DEVICE").write_text("0")
        self.wait(lambda: self.run.events("resumed")[resumed:], "the recovery from a wrong chip")
        assert [event["node"] for event in self.run.events("excluded")[excluded:]] == [node]
        self.excluded_rightly += 1
        self.let_train(12)
        kill_tree(raylet.pid)
        return "no restart"

    def kill_keeper(self, pid):
        services.keeper_beside(pid).kill()

    def kill_coordinator(self, pid):
        self.on_the_head("ray::Coordinator").kill()

    def kill_controller(self, pid):
        self.on_the_head("ray::TrainController").kill()

    def on_the_head(self, title):
        return next(each for each, own in services.actors_below(self.cluster.head.pid).items() if title in own)

    def kill_driver(self, pid):
        kill_tree(self.job.pid)
        self.submit(10**6)

    def finish(self):
        # MLflow keeps the steps that a restart undid, so the run must end beyond the furthest of them.
        furthest = max(self.run.curve())
        self.wait(lambda: self.run.last_step > furthest + 12, "the last steps")
        self.job.terminate()
        assert self.job.wait() == 130
        steps = self.run.result["step"]
        self.left = [folder for folder in self.folders if folder.exists()]
        # The run is at its end now, so one local job can close it and deliver what is left.
        local = [*self.recipe, "cluster.launcher=local", f"train.steps={steps}"]
        for options in (["run.name=chaos", f"mlflow.uri={self.uri}"], ["run.name=calm", "mlflow.enabled=false"]):
            machine = emulator.environment(2) | {"OMP_NUM_THREADS": "1"}
            run_raynpu("train", *local, *options, env=machine).check_returncode()
        return self.compare(steps, Run(self.folder / "calm"))

    def compare(self, steps, calm):
        from mlflow import MlflowClient

        client = MlflowClient(self.uri)
        runs = client.search_runs([client.get_experiment_by_name("raynpu").experiment_id])
        history = client.get_metric_history(runs[0].info.run_id, "train/loss")
        # MLflow cannot forget what a wrong chip has computed, and gets a second point for those steps.
        undone = [row for row in self.run.lines("metrics.jsonl") if "train/undone_steps" in row]
        points = sorted(
            (point.step, point.value)
            for point in history
            if not any(point.step > row["step"] and point.timestamp < 1000 * row["time"] for row in undone)
        )
        return {
            "steps": steps,
            "restarts": len(self.run.events("resumed")) - 1,
            "from_memory": sum(event["source"] == "memory" for event in self.run.events("resumed")),
            "excluded": len(self.run.events("excluded")),
            "steps_lost_with_a_node": self.lost_with_a_node,
            "segment_folders_left": len(self.left),
            "largest_weight_difference": largest_difference(self.run.tensors(), calm.tensors()),
            "mlflow_runs": len(runs),
            "mlflow_status": runs[0].info.status,
            "missing_steps": len(set(range(1, steps + 1)) - {step for step, _ in points}),
            "same_curve": points == sorted(calm.curve().items()),
            "first_step_that_differs": min((step for step, _ in set(points) - calm.curve().items()), default=None),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="seven faults instead of a hundred")
    parser.add_argument("--faults", nargs="+", choices=FULL, help="these instead")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--engine", choices=["ddp", "deepspeed", "fsdp"], default="ddp")
    parser.add_argument("--task", choices=TASKS, default="lm")
    options = parser.parse_args()
    faults = list(SHORT) if options.short else [fault for fault, count in FULL.items() for _ in range(count)]
    faults = options.faults or faults
    random.Random(options.seed).shuffle(faults)
    settings = options.seed, options.engine, options.task
    with tempfile.TemporaryDirectory() as folder, Chaos(Path(folder), *settings) as chaos:
        try:
            chaos.start()
            for fault in faults:
                chaos.inject(fault)
                print(f"survived {fault}, at step {chaos.run.last_step}", flush=True)
            report = {"faults": faults, **chaos.finish()}
        except BaseException:
            for log in Path(folder).glob("job.log"):
                print(log.read_text()[-5000:], file=sys.stderr)
            raise
    print(json.dumps(report))
    is_same = report["largest_weight_difference"] == 0 and report["mlflow_runs"] == 1 and report["same_curve"]
    is_cheap = max(report["steps_lost_with_a_node"], default=0) <= 2 * SNAPSHOT_EVERY
    sys.exit(not (is_same and is_cheap and report["excluded"] == chaos.excluded_rightly and not chaos.left))


if __name__ == "__main__":
    main()
