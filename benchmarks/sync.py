"""The CPU time of `raynpu sync` on a run of a million lines, all or nearly all of which MLflow has."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.contest import verdict
from tests.support.runs import TOY, run_raynpu, stored_in

LINES = 1_000_000
# MLflow imports its store, and that SQLAlchemy, only when the first client is made.
TIMED = """
import sys, time
import mlflow.store.tracking.sqlalchemy_store, raynpu.tracking.mlflow.mirror
from raynpu.commands.sync import sync_run
started = time.process_time()
sync_run(sys.argv[1], [])
print(time.process_time() - started)
"""


def append_steps(journal, steps):
    with open(journal, "a") as file:
        file.writelines(json.dumps({"step": s, "time": 1e9 + s, "train/loss": 1 / s}) + "\n" for s in steps)


def cpu_seconds(run):
    return float(subprocess.check_output([sys.executable, "-c", TIMED, run], text=True).splitlines()[-1])


def sync(rounds):
    with tempfile.TemporaryDirectory() as storage:
        local = {"cluster": {"launcher": "local", "device": "cpu"}, "mlflow.enabled": True}
        run_raynpu("train", *stored_in(storage, TOY, local), check=True)
        run = Path(storage, "run")
        append_steps(run / "metrics.jsonl", range(11, LINES + 1))
        print(f"\nCPU seconds of `raynpu sync` beyond its imports, on {LINES:,} lines")
        print(f"  the first delivery {cpu_seconds(run):.1f}")
        yield verdict("with nothing new", max(cpu_seconds(run) for _ in range(rounds)), 2)
        append_steps(run / "metrics.jsonl", range(LINES + 1, LINES + 101))
        yield verdict("with 100 new lines", cpu_seconds(run), 2)
