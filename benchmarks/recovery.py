"""The time from killing a worker to the next finished step, beside a plain Ray Train script with the same model."""

import json
import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.contest import shakespeare
from benchmarks.throughput import Work
from tests.runs import ROOT, Run, background, wait_until
from tests.services import RayCluster

KILLS = 3
MODEL = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}


def measure(job, run, victim):
    """Both jobs write `worker_started` events and a metrics row for each step."""
    seconds = []
    for _ in range(KILLS):
        rows = len(run.lines("metrics.jsonl"))
        wait_until(lambda rows=rows: len(run.lines("metrics.jsonl")) > rows + 150, "steady training", job)
        starts, killed_at = len(run.events("worker_started")), time.time()
        os.kill(victim(run.worker_pid(1)), signal.SIGKILL)
        restart = wait_until(lambda starts=starts: run.events("worker_started")[starts:], "the restart", job)[0]["time"]
        steps = wait_until(
            lambda since=restart: [r for r in run.lines("metrics.jsonl") if r["time"] > since], "a step", job
        )
        seconds.append(steps[0]["time"] - killed_at)
    return seconds


def main():
    with tempfile.TemporaryDirectory() as name, RayCluster("--num-cpus=2", env={"PYTHONPATH": str(ROOT)}) as cluster:
        folder, times = Path(name), {}
        work = Work("gpt_neox", MODEL | {"vocab_size": 256}, 0, 10**6, 1, shakespeare(), seq_len=64)
        (folder / "plain").mkdir()
        plain, _ = work.peer("ray_train", under_torchrun=False)
        with background(plain(folder / "plain"), folder / "log", cluster.env) as job:
            times["plain Ray Train"] = measure(job, Run(folder / "plain"), lambda pid: pid)
        ours, _ = work.ours({"checkpoint.every": 50, "recovery.max_failures": None})
        with background(ours(folder / "ours"), folder / "log", cluster.env) as job:
            run = Run(folder / "ours")
            times["raynpu, the training process"] = measure(job, run, lambda pid: pid)
            times["raynpu, the Ray worker above it"] = measure(
                job, run, lambda pid: psutil.Process(pid).parent().ppid()
            )
    peer = statistics.median(times["plain Ray Train"])
    for label, seconds in times.items():
        median = statistics.median(seconds)
        print(f"{label:34}{median:6.1f} s  ({min(seconds):.1f} to {max(seconds):.1f})  ratio {median / peer:.2f}")
    print(json.dumps(times))


if __name__ == "__main__":
    main()
