"""Runs raynpu and its peers in turn on one piece of work, and reports medians, spreads and ratios."""

import json
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support.runs import ROOT, Run, background, overrides, raynpu_command, wait_until

ENVIRONMENT = {"PYTHONPATH": os.pathsep.join([str(ROOT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])}
# A peer's Ray stays on this machine and sends nothing, as raynpu's does.
ENVIRONMENT |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def data_folder():
    return Path(os.environ.get("RAYNPU_TEST_DATA") or sys.exit("Set RAYNPU_TEST_DATA; docs/performance.md says how."))


def shakespeare():
    return str(data_folder() / "text/tinyshakespeare/input.txt")


def torchrun(workers):
    return [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={workers}"]


def peer(name, settings, under_torchrun=True):
    """A contestant is a function from its folder to its command."""
    start = torchrun(settings["workers"]) if under_torchrun else [sys.executable]
    if name == "sft":
        start = ["env", f"PYTHONPATH={ENVIRONMENT['PYTHONPATH']}{os.pathsep}{ROOT / '.venv/peers'}", *start]
    return lambda folder: [*start, "-m", f"benchmarks.peers.{name}", json.dumps(settings | {"folder": str(folder)})]


def ours(*layers, torchrun_workers=None):
    def command(folder):
        arguments = ["train", *overrides(*layers, {"run": {"name": folder.name, "storage": str(folder.parent)}})]
        if torchrun_workers:
            return [*torchrun(torchrun_workers), "-m", "raynpu", *arguments, "cluster.launcher=local"]
        return raynpu_command(*arguments)

    return command


@dataclass
class Trial:
    started: float
    rows: list

    def at(self, step, metric="time"):
        return next(row[metric] for row in self.rows if row["step"] == step and metric in row)

    def steps_per_s(self, first, last):
        return (last - first) / (self.at(last) - self.at(first))

    @property
    def seconds_to_first_step(self):
        return self.at(1) - self.started


def trial(contestant, folder, steps, until="train/loss", timeout_s=3600):
    """The job is ended as soon as it has logged `until` for its last step."""
    folder.mkdir()
    command = contestant(folder)
    run = Run(folder)
    log = folder.with_suffix(".log")
    started = time.time()
    with background(command, log, ENVIRONMENT) as job:
        try:
            wait_until(lambda: time.sleep(0.5) or steps in run.curve(until), "its last step", job, timeout_s)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{log.read_text()[-3000:]}") from None
    return Trial(started, run.lines("metrics.jsonl"))


def take_turns(contestants, rounds):
    """`contestants` maps a name to the arguments of `trial` but for its folder. Returns each one's trials."""
    trials = {name: [] for name in contestants}
    with tempfile.TemporaryDirectory() as storage:
        for turn in range(rounds):
            for index, (name, (contestant, *ending)) in enumerate(contestants.items()):
                trials[name].append(trial(contestant, Path(storage, f"run-{turn}-{index}"), *ending))
    return trials


def report(title, trials, measure, peers, bar, higher_is_better=True):
    """Prints the first of `trials` against the best of `peers`. Returns whether the bar holds."""
    print(f"\n{title}")
    medians = {}
    for name in dict.fromkeys([next(iter(trials)), *peers]):
        values = [measure(one) for one in trials[name]]
        medians[name] = statistics.median(values)
        print(f"  {name:28}{medians[name]:12,.1f}   ({min(values):,.1f} to {max(values):,.1f})")
    best = (max if higher_is_better else min)(medians[name] for name in peers)
    return verdict("ratio", medians[next(iter(trials))] / best, bar, higher_is_better)


def verdict(what, value, bar, higher_is_better=False):
    holds = value >= bar if higher_is_better else value <= bar
    print(f"  {what} {value:.3f}; the bar of {bar:g} {'holds' if holds else 'is MISSED'}", flush=True)
    return holds
