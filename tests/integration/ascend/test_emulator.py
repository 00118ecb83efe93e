"""The emulated NPU itself, and raynpu's operators on it. The checks are in `tests/emulator/checks`."""

import os
import subprocess
import sys

import pytest

from tests import emulator
from tests.support.runs import ROOT

pytestmark = pytest.mark.slow


def assert_pass(modules, *ranks):
    """Takes the variables of each process."""
    command = [sys.executable, "-m", "tests.emulator.checks", *modules]
    machine = os.environ | emulator.environment()
    machine.pop("ASCEND_RT_VISIBLE_DEVICES", None)
    # Error output is left to pytest, which shows it when the test fails.
    processes = [
        subprocess.Popen(command, env=machine | own, cwd=ROOT, stdout=subprocess.PIPE, text=True) for own in ranks
    ]
    try:
        outputs = [process.communicate(timeout=180)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(ranks)
    assert all(output.endswith("all passed\n") for output in outputs)


def test_the_device_its_limits_and_raynpus_operators():
    assert_pass(["device", "limits", "kernels"], {})


@pytest.mark.thorough
def test_hccl_and_the_counters_on_two_ranks(tmp_path):
    assert_pass(["two_ranks", "counting"], *({"RANK": rank, "STORE": str(tmp_path / "store")} for rank in "01"))
