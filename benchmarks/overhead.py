"""raynpu's own costs: the command line's start, memory over a long run, and a step's work on many ranks."""

import statistics
import subprocess
import tempfile
import timeit
from pathlib import Path

import psutil

from benchmarks.contest import ENVIRONMENT, ours, verdict
from raynpu.cluster.watchdog import Watchdog
from raynpu.config.schema import RecoveryConfig
from raynpu.data.layout import BatchLayout
from raynpu.data.loader import Batches
from tests.runs import TOY, Run, background, raynpu_command, wait_until


def overhead(rounds):
    print("\n`raynpu --help`")
    times = timeit.repeat(lambda: subprocess.check_output(raynpu_command("--help")), number=1, repeat=2 * rounds + 1)
    yield verdict("seconds", statistics.median(times), 0.5)
    print("\nMemory of the driver and its rank at step 20,000, over that at step 5,000")
    yield verdict("ratio", memory_growth(), 1.02)
    print("\nA step's plan for one rank, a heartbeat and a tick of the watchdog, on 1,024 ranks over 8")
    few, many = (min(timeit.repeat(one_step(ranks), number=500, repeat=5 * rounds)) for ranks in (8, 1024))
    yield verdict("ratio", many / few, 1.25)


def memory_growth():
    endless = {"train.steps": 10**6, "cluster": {"launcher": "local", "workers": 1, "device": "cpu"}}
    with tempfile.TemporaryDirectory() as storage:
        run, sizes = Run(Path(storage, "run")), []
        with background(ours(TOY, endless)(run.folder), Path(storage, "log"), ENVIRONMENT) as job:
            for step in (5_000, 20_000):
                wait_until(lambda step=step: max(run.checkpoints(), default=0) >= step, f"step {step}", job, 3600)
                sizes.append(psutil.Process(job.pid).memory_info().rss)
    return sizes[1] / sizes[0]


def one_step(ranks):
    """Only rank 0 sends events, so those do not depend on the ranks at all."""
    batches = Batches(range(4**10), list, BatchLayout(4 * ranks, ranks, 2), rank=ranks - 1, seed=0)
    watchdog, steps = Watchdog(ranks, RecoveryConfig()), iter(range(10**9))

    def work():
        step = next(steps)
        batches[step % 200]
        watchdog.hear({"rank": step % ranks, "mark": step, "slow": False})
        watchdog.tick(0.05)

    return work
