"""raynpu's own costs: the command line's start, and memory over a long run."""

import statistics
import subprocess
import tempfile
import timeit
from pathlib import Path

import psutil

from benchmarks.contest import ENVIRONMENT, ours, verdict
from tests.support.runs import TOY, Run, background, raynpu_command, wait_until


def overhead(rounds):
    print("\n`raynpu --help`")
    times = timeit.repeat(lambda: subprocess.check_output(raynpu_command("--help")), number=1, repeat=2 * rounds + 1)
    yield verdict("seconds", statistics.median(times), 0.5)
    print("\nMemory of the driver and its rank at step 20,000, over that at step 5,000")
    yield verdict("ratio", memory_growth(), 1.02)


def memory_growth():
    endless = {"train.steps": 10**6, "cluster": {"launcher": "local", "workers": 1, "device": "cpu"}}
    with tempfile.TemporaryDirectory() as storage:
        run = Run(Path(storage, "run"))
        sizes = []
        with background(ours(TOY, endless)(run.folder), Path(storage, "log"), ENVIRONMENT) as job:
            for step in (5_000, 20_000):
                wait_until(lambda step=step: max(run.checkpoints(), default=0) >= step, f"step {step}", job, 3600)
                sizes.append(psutil.Process(job.pid).memory_info().rss)
    return sizes[1] / sizes[0]
