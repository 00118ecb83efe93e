"""raynpu's calls, and the emulator's signatures, against Huawei's real wheel."""

import json
import os
import re
import subprocess
import sys
from typing import get_args

import pytest

from raynpu.config.schema import ProfileConfig
from tests import emulator
from tests.ascend.wheel import Package, faults_in, uses_in
from tests.runs import ROOT

TEXTS = [path.read_text().replace("from __future__", "#") for path in sorted(ROOT.glob("raynpu/**/*.py"))]
# The files that reach torch_npu. In the doctor's checks the name is a variable about the installed package.
SOURCE = "\n".join(
    text
    for text in TEXTS
    if re.search(r"^\s*import torch_npu|self\.module\.|torch\.npu", text, re.MULTILINE)
    and "torch_npu.requires" not in text
)
NAMES = sorted({name for name, _ in uses_in(SOURCE)})


@pytest.fixture(scope="module")
def wheel(real_torch_npu):
    return Package(real_torch_npu)


def test_every_name_and_keyword_that_raynpu_uses_is_in_the_wheel(wheel):
    assert {"torch_npu.npu_rms_norm", "torch_npu.npu.set_device", "torch_npu.profiler.profile"} <= set(NAMES)
    counters = [*get_args(ProfileConfig.model_fields["aic_metrics"].annotation), "AiCoreNone"]
    assert faults_in("\n".join([SOURCE, *(f"torch_npu.profiler.AiCMetrics.{name}" for name in counters)]), wheel) == []


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("epsilon=eps", "eps=eps"),
        ("pre_tockens=", "pre_tokens="),
        ("activate_left=", "left="),
        ("group_list_type=", "list_type="),
        ("probs=weights", "weights=weights"),
        ("torch_npu.npu_moe_token_permute", "torch_npu.npu_moe_permute"),
        ("rotary_mode=", "rotate_mode="),
        ("torch_npu.npu_swiglu", "torch_npu.npu_swi_glu"),
        ("set_compile_mode(jit_compile=", "set_compile_mode(jit="),
        ("l2_cache=options", "l2cache=options"),
        ("ProfilerActivity.NPU", "ProfilerActivity.ASCEND_CHIP"),
        ("self.module.max_memory_allocated", "self.module.peak_memory_allocated"),
    ],
)
def test_a_misspelling_is_caught(wheel, right, wrong):
    assert len(faults_in(SOURCE.replace(right, wrong), wheel)) == 1


def test_the_emulator_has_the_wheels_signatures(wheel):
    script = """
import inspect, json, operator, sys, torch_npu
found = {}
for name in sys.argv[1:]:
    value = operator.attrgetter(name.partition(".")[2])(torch_npu)
    if hasattr(value, "default"):
        found[name] = str(value.default._schema)
    elif inspect.isfunction(value) or inspect.isclass(value):
        found[name] = list(inspect.signature(value).parameters)
print(json.dumps(found))
"""
    printed = subprocess.check_output([sys.executable, "-c", script, *NAMES], env=os.environ | emulator.environment())
    emulated = {name: found for name, found in json.loads(printed).items() if wheel.signature(name) is not None}
    schemas = {f"torch_npu.{name}": str(schema) for name, schema in wheel.schemas().items()}
    assert len(emulated) > 15
    assert emulated == {name: schemas.get(name) or list(wheel.signature(name).parameters) for name in emulated}


def test_the_wheel_has_a_backward_pass_for_geglu_and_none_for_gemmas_norm(real_torch_npu):
    library = (real_torch_npu / "torch_npu/lib/libtorch_npu.so").read_bytes()
    assert b"NpuGegluBackward0" in library and b"NpuGemmaRmsNormBackward" not in library


def test_the_wheel_has_backward_passes_for_sorting_tokens_and_none_for_the_grouped_product(real_torch_npu):
    library = (real_torch_npu / "torch_npu/lib/libtorch_npu.so").read_bytes()
    assert b"NpuMoeTokenPermuteBackward0" in library and b"NpuMoeTokenUnpermuteBackward0" in library
    assert b"NpuGroupedMatmulBackward" not in library


def test_the_wheel_registers_the_compiler_backend_and_knows_the_variables_that_raynpu_sets(real_torch_npu):
    (entry_points,) = real_torch_npu.glob("torch_npu-*.dist-info/entry_points.txt")
    assert "\nnpu = " in entry_points.read_text().partition("[torch_dynamo_backends]")[2]
    library = (real_torch_npu / "torch_npu/lib/libtorch_npu.so").read_bytes()
    for variable in (
        "RANK_TABLE_FILE",
        "TASK_QUEUE_ENABLE",
        "PYTORCH_NPU_ALLOC_CONF",
        "HCCL_EXEC_TIMEOUT",
        "CPU_AFFINITY_CONF",
    ):
        assert variable in "".join(TEXTS) and variable.encode() in library


def test_the_npu_constraints_pin_the_torch_that_the_wheel_requires(real_torch_npu):
    from packaging.requirements import Requirement

    pins = dict(
        line.split("==") for line in (ROOT / "constraints-npu.txt").read_text().splitlines() if line[:1].isalpha()
    )
    (metadata,) = real_torch_npu.glob("torch_npu-*.dist-info/METADATA")
    lines = metadata.read_text().splitlines()
    required = [Requirement(line.partition(": ")[2]) for line in lines if line.startswith("Requires-Dist")]
    assert f"Version: {pins['torch_npu']}" in lines
    assert pins["torch"].endswith("+cpu") and all(
        r.specifier.contains(pins["torch"]) for r in required if r.name == "torch"
    )
