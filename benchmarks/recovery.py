"""The time from a kill to the next finished step on two emulated NPUs, beside a plain Ray Train script."""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.contest import ENVIRONMENT, shakespeare, verdict
from benchmarks.throughput import Work
from tests import emulator
from tests.support.runs import ROOT, Run, background, wait_until
from tests.support.services import RayCluster, keeper_beside

KILLS = 3
BAR = 1
MODEL = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
PEER = "plain Ray Train"
STEADY_S = 5


def measure(job, run, victim_of):
    """Both jobs write `worker_started` events and a metrics row for each step."""
    seconds = []
    for _ in range(KILLS):
        wait_until(lambda: run.last_step > 50, "steady training", job)
        time.sleep(STEADY_S)
        victim = victim_of(psutil.Process(run.worker_pid(1)))
        starts = len(run.events("worker_started"))
        killed_at = time.time()
        victim.kill()

        def first_step(starts=starts):
            # Reading the journals more often would take the cores from the restart.
            time.sleep(0.5)
            restart = run.events("worker_started")[starts:]
            return restart and next((row for row in run.lines("metrics.jsonl") if row["time"] > restart[0]["time"]), 0)

        seconds.append(wait_until(first_step, "a step", job)["time"] - killed_at)
    return seconds


def main():
    machine = emulator.environment(2)
    machine["PYTHONPATH"] += f":{ROOT}"
    work = Work("gpt_neox", MODEL | {"vocab_size": 256}, 0, 10**6, 1, shakespeare(), seq_len=64, device="npu")
    options = {"checkpoint.every": 50, "engine.precision": "fp32"}
    times = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with RayCluster("--num-cpus=0", env={"PYTHONPATH": str(ROOT)}) as cluster:
            cluster.add_node("--num-cpus=2", '--resources={"NPU": 2}', env=machine)
            (folder / "plain").mkdir()
            plain, _ = work.peer("ray_train", under_torchrun=False)
            with background(plain(folder / "plain"), folder / "log", ENVIRONMENT | cluster.env) as job:
                times[PEER] = measure(job, Run(folder / "plain"), lambda rank: rank)
            with background(work.ours(options)[0](folder / "ray"), folder / "log", ENVIRONMENT | cluster.env) as job:
                run = Run(folder / "ray")
                times["a rank, under Ray"] = measure(job, run, lambda rank: rank)
                times["a node's keeper"] = measure(job, run, lambda rank: keeper_beside(rank.pid))
        local, _ = work.ours(options, "cluster.launcher=local")
        with background(local(folder / "local"), folder / "log", machine) as job:
            times["a rank, under the local launcher"] = measure(job, Run(folder / "local"), lambda rank: rank)
    peer = statistics.median(times[PEER])
    verdicts = []
    for label, seconds in times.items():
        median = statistics.median(seconds)
        print(f"{label:34}{median:6.1f} s  ({min(seconds):.1f} to {max(seconds):.1f})  ratio {median / peer:.2f}")
        if label.startswith("a rank"):
            verdicts.append(verdict("ratio", median / peer, BAR))
    print(json.dumps(times))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
