"""Whether `raynpu verify` raises false alarms and finds wrong operators, on the emulated NPU, in one process.

    python -m benchmarks.verify [--seeds 20] [--only healthy|faults] [--models llama segmenter]

It exits with 1 if a healthy step differs, or if a fault is missed or blamed on another module, pass or operator.
"""

import argparse
import os
import subprocess
import sys
import time

from tests import emulator

PRECISIONS = ("fp32", "bf16")


def healthy(seeds, models):
    from tests.support.verifying import MODELS, verified

    print(f"{'model':18}{'precision':11}{'agree':>6}{'largest error / allowed':>25}{'too noisy':>11}{'s':>6}")
    holds = True
    for model in models or MODELS:
        for precision in PRECISIONS:
            started = time.monotonic()
            results = [verified(model, {"engine.precision": precision, "run.seed": seed}) for seed in range(seeds)]
            rows = [row for result in results for row in [*result["differences"], *result["closest"]]]
            worst = max(rows, key=lambda row: row["error"] / row["allowed"])
            agreeing = sum(result["agrees"] for result in results)
            noisy = sorted({module for result in results for module in result["too_noisy"]})
            holds &= agreeing == seeds
            figures = f"{agreeing:6}{worst['error'] / worst['allowed']:25.2f}{len(noisy):11}"
            seconds = time.monotonic() - started
            print(f"{model:18}{precision:11}{figures}{seconds:6.0f}  {worst['module']} {worst['pass']}", flush=True)
    return holds


def faults():
    from tests.support.verifying import FAULTS, blamed, wrongly

    holds = True
    for precision in PRECISIONS:
        for fault in FAULTS:
            first = wrongly(fault, precision)["first_difference"]
            is_named = blamed(first) == fault.expected
            holds &= is_named
            figures = f"{first['error']:.4f} of {first['allowed']:.5f} allowed" if first else ""
            print(f"{precision}  {'named' if is_named else 'MISSED'}  {fault.expected}  {figures}", flush=True)
    return holds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", choices=["healthy", "faults"])
    parser.add_argument("--models", nargs="+")
    options = parser.parse_args()
    if "EMULATED_NPU_DEVICES" not in os.environ:
        # With noise, a product's last bit differs from the CPU's, as on a real chip.
        variables = os.environ | emulator.environment(1) | {"EMULATED_NPU_NOISE": "1"}
        sys.exit(subprocess.run([sys.executable, "-m", "benchmarks.verify", *sys.argv[1:]], env=variables).returncode)
    verdicts = [options.only == "faults" or healthy(options.seeds, options.models)]
    verdicts.append(options.only == "healthy" or faults())
    sys.exit(not all(verdicts))
