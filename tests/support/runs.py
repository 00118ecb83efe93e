"""Starting jobs, and reading what they leave."""

import glob
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from raynpu.api import training_config
from raynpu.config.layers import as_overrides
from raynpu.launch.local import LocalLauncher, local_pool

ROOT = Path(__file__).resolve().parents[2]
ENGINES = {
    "ddp": {"engine": {"name": "ddp"}},
    **{f"zero{stage}": {"engine": {"name": "deepspeed", "zero_stage": stage}} for stage in (1, 2, 3)},
    "fsdp": {"engine": {"name": "fsdp"}},
}
QUIET = {"mlflow.enabled": False, "log.every": 1}
TOY = {"task": "tests.toy:ToyTask", "train": {"steps": 10, "batch_size": 7}, "optimizer.lr": 0.01}
TINY_LM = {
    "model.config": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2},
    "data": {"train": "builtin://python-docs", "seq_len": 16},
    "train": {"steps": 4, "batch_size": 4},
    "eval.max_samples": 8,
}


class Trainer:
    def __init__(self, forks, storage):
        self.forks = forks
        self.storage = storage
        # Of the machine, where they are not CPUs. Those beyond the workers are spares.
        self.devices = None

    def config(self, *layers, name="run", workers=1):
        cluster = {"launcher": "local", "device": self.forks.device, "workers": workers}
        base = {"run": {"name": name, "storage": str(self.storage)}, "cluster": cluster}
        return training_config([base, QUIET, *layers])

    def launcher(self, config):
        # One thread for each rank, however many there are: sums round differently on two.
        device = self.forks.device
        pool = [replace(placed, cores=1) for placed in local_pool(device, self.devices or config.cluster.workers)]
        return LocalLauncher(config, device, pool, self.forks.start_rank)

    def __call__(self, *layers, name="run", workers=1):
        from raynpu.driver.job import run_job

        config = self.config(*layers, name=name, workers=workers)
        with self.launcher(config) as launcher:
            result = run_job(config, launcher, time.monotonic())
        run = self.run(name)
        run.returned = result
        return run

    def evaluate(self, source, *layers, workers=1):
        from raynpu.driver.scoring import run_evaluation
        from raynpu.sources.source import open_task

        cluster = {"launcher": "local", "device": "cpu", "workers": workers}
        base = {"run": {"name": f"eval-{time.time_ns()}", "storage": str(self.storage)}, "cluster": cluster}
        opened, task = open_task(str(source), [base, QUIET, *layers])
        with self.launcher(task.config) as launcher:
            return run_evaluation(opened, task.config, launcher)

    def run(self, name="run"):
        return Run(self.storage / name)


class Run:
    def __init__(self, folder):
        self.folder = Path(folder)

    def lines(self, name):
        path = self.folder / name
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def events(self, name):
        return [event for event in self.lines("events.jsonl") if event["event"] == name]

    def curve(self, metric="train/loss"):
        return {row["step"]: row[metric] for row in self.lines("metrics.jsonl") if metric in row}

    @property
    def result(self):
        return json.loads((self.folder / "result.json").read_text())

    @property
    def last_step(self):
        return next((row["step"] for row in reversed(self.lines("metrics.jsonl"))), 0)

    def checkpoints(self):
        return sorted(int(path.parent.name[5:]) for path in self.folder.glob("checkpoints/*/manifest.json"))

    def checkpoint(self, step=None):
        return self.folder / "checkpoints" / f"step-{step or self.checkpoints()[-1]:08d}"

    def tensors(self, step=None, prefix=""):
        """Reads a checkpoint by its documented format, with the safetensors library and none of raynpu's code."""
        import torch
        from safetensors.torch import load_file

        folder = self.checkpoint(step)
        manifest = json.loads((folder / "manifest.json").read_text())
        shards = [load_file(folder / file["name"]) for file in manifest["files"]]

        def whole(name, tensor):
            entries = sorted(tensor["pieces"], key=lambda entry: entry[1])
            files = [first + number * stride for first, _, _, count, stride in entries for number in range(count)]
            flat = torch.cat([shards[file][name] for file in files])
            if tensor.get("column_blocks", 1) > 1:
                flat = torch.cat(
                    [block.view(tensor["shape"][0], -1) for block in flat.chunk(tensor["column_blocks"])], 1
                )
            return flat.view(tensor["shape"])

        return {
            name.removeprefix(prefix): whole(name, tensor)
            for name, tensor in manifest["tensors"].items()
            if name.startswith(prefix)
        }

    def weights(self, step=None):
        return self.tensors(step, "model/")

    def files(self):
        """Every file's bytes, but for the lease and files that are still being written."""
        paths = [path for path in self.folder.rglob("*") if path.name != "lease.json" and path.suffix != ".tmp"]
        return {path: path.read_bytes() for path in paths if path.is_file()}

    def worker_pid(self, rank):
        return [event["pid"] for event in self.events("worker_started") if event["rank"] == rank][-1]


@contextmanager
def with_kernels(task, model, kernels):
    with ExitStack() as undo:
        yield task.model_spec.apply_kernels(model, kernels, undo)


def largest_difference(one, other):
    assert one.keys() == other.keys() and one
    return max(
        float(abs(one[key] - other[key]).max() if hasattr(one[key], "max") else abs(one[key] - other[key]))
        for key in one
    )


def overrides(*layers):
    return as_overrides(layers)


def stored_in(folder, *layers):
    """The arguments of a quiet run named `run`."""
    return overrides(QUIET, {"run": {"name": "run", "storage": str(folder)}}, *layers)


def raynpu_command(*arguments):
    return [sys.executable, "-m", "raynpu", *map(str, arguments)]


def run_raynpu(*arguments, env=None, **options):
    command = raynpu_command(*arguments)
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=600, **options)


@contextmanager
def background(command, log, env=None, **options):
    """A process whose output goes to `log`. It and its descendants are ended on leaving."""
    with open(log, "a") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | (env or {}), **options)
    try:
        yield process
    finally:
        kill_tree(process.pid)
        process.wait()


def heed_signals():
    """For a child. Tests that run in the background, or under `nohup`, would pass on that these are ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def descendants(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).children(recursive=True)
    return []


def segment_folders(pid):
    """Those in shared memory that `pid` and the processes below it hold."""
    held = set()
    for process in [psutil.Process(pid), *descendants(pid)] if psutil.pid_exists(pid) else []:
        held |= {Path(os.path.realpath(link)) for link in glob.glob(f"/proc/{process.pid}/fd/*")}
    return sorted(path for path in held if path.parent == Path("/dev/shm") and path.is_dir())


def kill_tree(pid):
    with suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(pid), *descendants(pid)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, what, process=None, timeout_s=300):
    """The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + timeout_s
    while True:
        ended = process is not None and process.poll() is not None
        if value := condition():
            return value
        assert not ended, f"the job ended with status {process.returncode} before {what}"
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
