"""Measures the guard against wrong chips on two emulated NPUs: what it catches, its false alarms, and its cost.

The checks of a run do not depend on each other. So one run gives many trials: after each step, rank 1's chip has each
fault in turn for the length of one check.
"""

import argparse
import json
import os
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import raynpu
from benchmarks.contest import verdict
from benchmarks.counting import works
from raynpu.training.audit.guard import CHECK_COST, DeviceGuard
from raynpu.training.failures import WrongResult
from tests import emulator
from tests.support.fork_server import ForkServer
from tests.support.runs import Trainer

ERRORS = ["0.001", "0.01", "0.05", "bit"]
# A fault in every product is tried at so many steps, and one in a thousand at all.
TRIALS_OF_A_STEADY_FAULT = 5
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
QWEN3 = {
    "model": {"family": "qwen3", "config": SIZES | {"head_dim": 32}},
    "data": {"train": "builtin://python-docs", "seq_len": 32},
    "train.batch_size": 4,
    "eval.enabled": False,
    "recovery.snapshot_every": None,
    "log.every": 1000,
}


class InPlaceOfEachCheck(raynpu.Callback):
    """Calls `measure` where the guard would check. Rank 0 writes the tally to `path`."""

    def __init__(self, path):
        self.path = Path(path)
        self.tally = Counter()

    def before_training(self, run):
        DeviceGuard.verify = lambda guard, stepper: self.measure(guard, stepper)

    def after_training(self, run):
        if os.environ["RANK"] == "0":
            self.path.write_text(json.dumps(self.tally))


class TryFaults(InPlaceOfEachCheck):
    def measure(self, guard, stepper):
        for every in (1, 1000) if stepper.step <= TRIALS_OF_A_STEADY_FAULT else (1000,):
            for error in ERRORS:
                fault = {"DRIFTING_DEVICE": "1", "DRIFT": error, "DRIFT_EVERY": str(every)}
                with mock.patch.dict(os.environ, {f"EMULATED_NPU_{name}": value for name, value in fault.items()}):
                    try:
                        guard.check(stepper)
                    except WrongResult as wrong:
                        self.tally[f"{error} {every} {'caught' if wrong.suspects == [1] else 'unsettled'}"] += 1
                self.tally[f"{error} {every} checks"] += 1


class CountACheck(InPlaceOfEachCheck):
    def measure(self, guard, stepper):
        from emulated_chip.recording import take_recording

        from benchmarks.counting.tally import Tally

        step = Tally(take_recording()).counts()
        if stepper.step == works.COUNTED_STEP:
            guard.check(stepper)
            check = Tally(take_recording()).counts()
            self.tally.update({name: check[name] / step[name] for name in ("operators", "operator_mb", "sent_mb")})


def measured(train, kind, name, *layers):
    path = train.storage.with_name(f"{name}.json")
    callback = {"name": f"benchmarks.wrong_results:{kind.__name__}", "arguments": {"path": str(path)}}
    train(*layers, {"callbacks": [callback], "recovery.verify_every": 1}, name=name, workers=2)
    return Counter(json.loads(path.read_text()))


def caught(train, options):
    holds = True
    for precision in ("fp32", "bf16"):
        size = {"model.config.num_hidden_layers": options.layers, "train.steps": options.checks}
        tally = measured(train, TryFaults, precision, QWEN3, size, {"engine.precision": precision})
        for every in (1, 1000):
            for error in ERRORS:
                found, unsettled, checks = (
                    tally[f"{error} {every} {key}"] for key in ("caught", "unsettled", "checks")
                )
                later = f"after {checks / found:.1f} checks on average" if found else "never"
                print(
                    f"{precision}, {error} in 1 of {every}: {found} of {checks} checks, {later}; {unsettled} unsettled"
                )
                holds &= every > 1 or found == checks
    return holds


def alarms(train, options):
    train.forks.variables["EMULATED_NPU_NOISE"] = "1"
    size = {"model.config.num_hidden_layers": 1, "train.steps": options.steps}
    run = train(QWEN3, size, {"recovery": {"verify_every": 20, "max_failures": 0}}, name="noisy", workers=2)
    train.forks.variables.clear()
    print(f"{options.steps:,} steps in bf16 with rounding noise: {len(run.events('verified'))} checks, and no alarm")
    return True


def cost(train, options):
    work = replace(works.DENSE, model=works.DENSE.model | {"num_hidden_layers": 4, "vocab_size": 2713}, length=128)
    # With one micro-batch in a step, `auto` checks at most once in 100 * CHECK_COST steps.
    one_micro_batch = {"train": {"batch_size": works.RANKS * works.MICRO_BATCH, "steps": works.COUNTED_STEP}}
    tally = measured(train, CountACheck, "counted", *works.recipe(work, "unused"), one_micro_batch)
    print("A check over a step of one micro-batch:", {name: round(ratio, 2) for name, ratio in tally.items()})
    return verdict("percent of the work", max(tally.values()) / CHECK_COST, 1, higher_is_better=False)


def main():
    parts = {part.__name__: part for part in (cost, caught, alarms)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--checks", type=int, default=40, help="of each fault in one product of 1,000")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=10_000, help="of the healthy run")
    options = parser.parse_args()
    forks = ForkServer("npu", emulator.environment(2))
    try:
        with tempfile.TemporaryDirectory() as folder:
            verdicts = [parts[name](Trainer(forks, Path(folder, "runs")), options) for name in options.only]
    finally:
        forks.end()
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
