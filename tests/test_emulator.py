"""Tests of the emulated NPU itself. Starting torch is slow, so each process runs a whole module of checks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import emulator

REPOSITORY = Path(__file__).parent.parent


def run_together(*commands, **machine) -> list[str]:
    """Run Python with each list of arguments, on one emulated machine; return the last line that each printed."""
    environment = {**os.environ, **emulator.environment(**machine)}
    environment.pop("ASCEND_RT_VISIBLE_DEVICES", None)
    # Error output is left to pytest, which shows it when the test fails.
    processes = [
        subprocess.Popen([sys.executable, *command], env=environment, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True)
        for command in commands
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return [output.splitlines()[-1] for output in outputs]


@pytest.mark.thorough
def test_device_operators_and_profiler(tmp_path):
    assert run_together(["-m", "tests.emulator.checks.one_process", tmp_path]) == ["all passed"]


def test_hccl_between_two_ranks(tmp_path):
    ranks = [["-m", "tests.emulator.checks.two_ranks", rank, tmp_path / "store"] for rank in "01"]
    assert run_together(*ranks) == ["all passed", "all passed"]


@pytest.mark.thorough
def test_hccl_on_subgroups_of_three_ranks(tmp_path):
    ranks = [["-m", "tests.emulator.checks.subgroups", rank, tmp_path / "store"] for rank in "012"]
    assert run_together(*ranks) == ["all passed"] * 3


@pytest.mark.thorough
def test_the_operators_of_a_mixture_of_experts():
    assert run_together(["-m", "tests.emulator.checks.experts"]) == ["all passed"]


def test_first_generation_chip_imported_before_torch():
    script = "from torch_npu import npu; print(npu.device_count(), npu.get_device_name(), npu.is_bf16_supported())"
    assert run_together(["-c", script], devices=2, chip="Ascend910B") == ["2 Ascend910B False"]
