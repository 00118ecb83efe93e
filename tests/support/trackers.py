"""Trackers that record or misbehave, and readers of the real libraries' offline files."""

import json
import os
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import raynpu

ERRORS = {"raise": RuntimeError, "exit": SystemExit}


class Recording(raynpu.Tracker):
    """Writes each call to `path`. In `method`, from `step` on, it first does as `fault` says: raise, exit or hang."""

    def __init__(self, path, method=None, fault=None, step=0):
        self.path = path
        self.method = method
        self.fault = fault
        self.step = step
        self.record("build")

    def start(self, run):
        self.record("start", run.name, run.id, str(run.folder), run.config)

    def log(self, step, metrics):
        self.record("log", step, metrics)

    def finish(self, status):
        self.record("finish", status)

    def record(self, method, *arguments):
        if method == self.method and (method != "log" or arguments[0] >= self.step):
            if self.fault == "hang":
                threading.Event().wait()
            raise ERRORS[self.fault](f"the tracker broke on {arguments}")
        with open(self.path, "a") as file:
            print(json.dumps([method, *arguments]), file=file)


def recording(path, **arguments):
    return {"name": "tests.support.trackers:Recording", "arguments": {"path": str(path), **arguments}}


def calls(path, method):
    lines = Path(path).read_text().split("\n")[:-1] if Path(path).exists() else []
    return [arguments for name, *arguments in map(json.loads, lines) if name == method]


@dataclass
class OfflineJob:
    id: str
    project: str
    name: str
    # As (step, metric, value), in order.
    points: list
    ending: object
    records: list


def wandb_jobs(folder):
    jobs = []
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(file)]
        quiet = os.environ | {"WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}
        printed = subprocess.run(command, capture_output=True, text=True, check=True, env=quiet).stdout
        records = [json.loads(line) for line in printed.splitlines()]
        rows = [record["history"]["item"] for record in records if record["type"] == "history"]
        points = [(row["step"], name, value) for row in rows for name, value in row.items() if "/" in name]
        run = next(record["run"] for record in records if record["type"] == "run")
        ending = next((record["exit"]["exit_code"] for record in records if record["type"] == "exit"), None)
        jobs.append(OfflineJob(run["run_id"], run["project"], run["display_name"], points, ending, records))
    return jobs


def swanlab_jobs(folder):
    # The reader that `swanlab sync` uses.
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.proto.swanlab.run.v1.run_pb2 import RunState
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    jobs = []
    for file in sorted(folder.glob("swanlab/run-*/*.swanlab")):
        reader = DataStoreReader()
        reader.open(file)
        records = [Record.FromString(data) for data in reader]
        reader.close()
        scalars = [record.scalar for record in records if record.HasField("scalar")]
        points = [(scalar.step, scalar.key, scalar.value.number) for scalar in scalars]
        ending = next((RunState.Name(record.finish.state) for record in records if record.HasField("finish")), None)
        start = records[0].start
        jobs.append(OfflineJob(start.id, start.project, start.name, points, ending, records))
    return jobs
