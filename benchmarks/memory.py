"""A rank's peak memory under each engine for Pythia-410M's shape, beside `raynpu plan`'s estimate.

Each engine starts, takes two steps with a background save after each, and resumes for a third. The peak is the
kernel's own high-water mark, and the idle size is the same job's with a model of next to nothing.
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.contest import verdict
from raynpu.driver.plan import make_plan
from tests.support.fork_server import ForkServer
from tests.support.runs import ENGINES, ROOT, Trainer

RANKS = 4
RECIPE = [
    ROOT / "configs/pretrain/pythia-410m.yaml",
    {"data": {"train": "builtin://python-docs", "seq_len": 32}, "engine.precision": "fp32", "eval.enabled": False},
    {
        "train": {"batch_size": RANKS, "micro_batch_size": 1},
        "checkpoint": {"every": 1, "keep": 1},
        "cluster.device": "cpu",
    },
]
IDLE = {"model.config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 256}}


def high_water_mb(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def peak_mb(train, host, layers, workers, name):
    """The largest over the ranks and both jobs."""
    peak = 0.0
    with ThreadPoolExecutor(1) as thread:
        for steps in (2, 3):
            job = thread.submit(train, *layers, {"train.steps": steps, "cluster.workers": workers}, name=name)
            while not job.done():
                for rank in psutil.Process(host.process.pid).children():
                    with suppress(OSError, IndexError):
                        peak = max(peak, high_water_mb(rank.pid))
                time.sleep(0.05)
            job.result()
    return peak


def measure(host, engine):
    """Returns the measured and the estimated MB above idle."""
    with tempfile.TemporaryDirectory() as storage:
        train = Trainer(host, Path(storage))
        layers = [*RECIPE, ENGINES[engine]]

        def estimate(workers):
            return make_plan(train.config(*layers, {"cluster.workers": workers})).summary()["memory_mb"]

        planned = estimate(RANKS)
        workers = RANKS if 1.15 * RANKS * planned["total"] * 2**20 < psutil.virtual_memory().available else 2
        peak = peak_mb(train, host, layers, workers, "run") - peak_mb(train, host, [*layers, IDLE], workers, "idle")
        if workers != RANKS:
            # Under DDP only a rank's share of the checkpoint's copy depends on their number.
            assert engine == "ddp", f"{RANKS} ranks of {engine} do not fit this machine"
            extra = estimate(workers)["checkpoint"] - planned["checkpoint"]
            print(f"  {RANKS} ranks do not fit: {peak:,.0f} MB on {workers}, less {extra:,.0f} MB of checkpoint")
            peak -= extra
    print(f"  measured {peak:,.0f} MB, planned {planned['total']:,.0f} MB")
    return peak, planned["total"]


def main():
    host = ForkServer()
    peaks = {}
    verdicts = []
    try:
        for engine in sys.argv[1:] or ["ddp", "fsdp", "zero3"]:
            print(engine, flush=True)
            peaks[engine], planned = measure(host, engine)
            verdicts.append(verdict("the plan's error", abs(planned / peaks[engine] - 1), 0.25))
            if engine in ("fsdp", "zero3") and "ddp" in peaks:
                verdicts.append(verdict("ratio to DDP", peaks[engine] / peaks["ddp"], 0.45))
    finally:
        host.end()
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
