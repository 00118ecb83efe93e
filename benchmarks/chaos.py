"""Puts one seeded run through many faults, and compares it with an undisturbed one.

Needs the `dev` extra. It starts its own Ray cluster and MLflow server, on loopback.
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

# As a script, this file does not have the repository on its path.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests import services
from tests.runs import (
    ROOT,
    Run,
    background,
    kill_tree,
    largest_difference,
    overrides,
    raynpu_command,
    run_raynpu,
    wait_until,
)

SHORT = ["kill", "kill_in_save", "freeze", "truncate_shard", "mlflow_outage", "lose_node"]
FULL = [*SHORT * 2, *["kill", "kill_in_save"] * 3, "freeze", "truncate_shard", "kill_ray_worker", "kill_driver"]
RECIPE = {
    "model.config": {"hidden_size": 128, "num_hidden_layers": 2, "hidden_dropout": 0.1},
    "data": {"train": "builtin://python-docs", "seq_len": 16},
    "train.batch_size": 4,
    "schedule.name": "constant",
    "eval.enabled": False,
    "log.every": 1,
    "cluster.workers": 2,
    "recovery": {"max_failures": None, "hang_timeout_s": 5},
}


class Chaos(ExitStack):
    def __init__(self, folder, seed, engine):
        super().__init__()
        self.folder, self.random, self.run = folder, random.Random(seed), Run(folder / "chaos")
        self.recipe = overrides(RECIPE, {"run.storage": str(folder), "engine.name": engine})

    def start(self):
        port = services.free_port()
        self.uri = f"http://127.0.0.1:{port}"
        self.server = self.enter_context(services.mlflow_server(self.folder, port))
        self.cluster = self.enter_context(services.RayCluster("--num-cpus=0", env={"PYTHONPATH": str(ROOT)}))
        # Each node has one core, so a rank has one thread wherever it lands.
        for _ in range(2):
            self.cluster.add_node("--num-cpus=1")
        self.submit(10**6)

    def submit(self, steps):
        options = ["run.name=chaos", f"mlflow.uri={self.uri}", "checkpoint.every=10", f"train.steps={steps}"]
        command = raynpu_command("train", *self.recipe, *options)
        self.job = self.enter_context(background(command, self.folder / "job.log", self.cluster.env))

    def wait(self, condition, what):
        return wait_until(condition, what, self.job)

    def let_train(self, steps):
        rows = len(self.run.lines("metrics.jsonl"))
        self.wait(lambda: len(self.run.lines("metrics.jsonl")) >= rows + steps, "more steps")

    def inject(self, fault):
        self.let_train(self.random.randint(12, 25))
        time.sleep(self.random.random() / 10)
        restarts = len(self.run.events("resumed"))
        if getattr(self, fault)(self.run.worker_pid(self.random.randrange(2))) != "no restart":
            self.wait(lambda: len(self.run.events("resumed")) > restarts, f"the recovery from {fault}")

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

    def mlflow_outage(self, pid):
        with services.suspended(self.server.pid):
            self.let_train(60)
        return "no restart"

    def lose_node(self, pid):
        services.lose_node_of(pid)
        self.cluster.add_node("--num-cpus=1")

    def kill_ray_worker(self, pid):
        self.kill(psutil.Process(pid).parent().ppid())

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
        # The run is at its end now, so one local job can close it and deliver what is left.
        local = [*self.recipe, "cluster.launcher=local", f"train.steps={steps}"]
        for options in (["run.name=chaos", f"mlflow.uri={self.uri}"], ["run.name=calm", "mlflow.enabled=false"]):
            run_raynpu("train", *local, *options, env={"OMP_NUM_THREADS": "1"}).check_returncode()
        return self.compare(steps, Run(self.folder / "calm"))

    def compare(self, steps, calm):
        from mlflow import MlflowClient

        client = MlflowClient(self.uri)
        runs = client.search_runs([client.get_experiment_by_name("raynpu").experiment_id])
        points = sorted((p.step, p.value) for p in client.get_metric_history(runs[0].info.run_id, "train/loss"))
        return {
            "steps": steps,
            "restarts": len(self.run.events("resumed")) - 1,
            "largest_weight_difference": largest_difference(self.run.tensors(), calm.tensors()),
            "mlflow_runs": len(runs),
            "mlflow_status": runs[0].info.status,
            "missing_steps": len(set(range(1, steps + 1)) - {step for step, _ in points}),
            "same_curve": points == sorted(calm.curve().items()),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="each kind of fault once")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--engine", choices=["ddp", "deepspeed"], default="ddp")
    options = parser.parse_args()
    faults = list(SHORT if options.short else FULL)
    random.Random(options.seed).shuffle(faults)
    with tempfile.TemporaryDirectory() as folder, Chaos(Path(folder), options.seed, options.engine) as chaos:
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
    sys.exit(report["largest_weight_difference"] != 0 or report["mlflow_runs"] != 1 or not report["same_curve"])


if __name__ == "__main__":
    main()
