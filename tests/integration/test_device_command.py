"""`make test-device`, rehearsed on the emulated NPU in a Python that cannot import Ray or MLflow."""

import json
import os
import subprocess
import sys

import pytest

from tests import emulator
from tests.support.runs import ROOT

pytestmark = pytest.mark.slow


def make_test_device(tmp_path, env, *arguments):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules.update(ray=None, mlflow=None)")
    path = {"PYTHONPATH": f"{tmp_path}:{env.get('PYTHONPATH', '')}", "OUT": str(tmp_path)}
    command = ["make", "test-device", f"PYTHON={sys.executable}", f"ARGS={' '.join(arguments)}"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | env | path, capture_output=True, text=True)
    return done, json.loads((tmp_path / "device-report.json").read_text())


@pytest.mark.thorough
def test_without_a_device_it_fails_and_says_so(tmp_path):
    done, report = make_test_device(tmp_path, {})
    assert done.returncode and not report["passed"] and "finds no GPU or NPU" in report["checks"]["device"]["error"]


@pytest.mark.thorough
def test_what_found_no_time_has_not_passed(tmp_path):
    done, report = make_test_device(tmp_path, emulator.environment(), "--seconds=0")
    device, *others = report["checks"].values()
    assert done.returncode and (device["kind"], device["count"]) == ("npu", 8)
    assert len(others) == 14 and all("no time was left" in check["error"] for check in others)


@pytest.mark.showcase
def test_two_of_its_checks_pass_on_the_emulated_npu(tmp_path):
    """Every job of it starts cold, so all of them would take ten minutes."""
    done, report = make_test_device(tmp_path, emulator.environment(), "--only bf16 snapshot")
    assert done.returncode == 0 and report["passed"], done.stdout + done.stderr
    checks = report["checks"]
    assert list(checks) == ["device", "bf16", "snapshot"] and checks["bf16"]["backend"] == "hccl"
    assert checks["bf16"]["largest_loss_difference"] > 0
