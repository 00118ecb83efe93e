"""What raynpu assumes of Huawei's wheel, and that no run would show."""

from packaging.requirements import Requirement

from tests.support.runs import ROOT


def test_it_registers_the_compiler_backend_and_knows_the_variables_that_raynpu_sets(real_torch_npu):
    (entry_points,) = real_torch_npu.glob("torch_npu-*.dist-info/entry_points.txt")
    assert "\nnpu = " in entry_points.read_text().partition("[torch_dynamo_backends]")[2]
    library = (real_torch_npu / "torch_npu/lib/libtorch_npu.so").read_bytes()
    source = "".join(path.read_text() for path in ROOT.glob("raynpu/**/*.py"))
    for variable in ("PYTORCH_NPU_ALLOC_CONF", "HCCL_EXEC_TIMEOUT", "CPU_AFFINITY_CONF"):
        assert variable in source and variable.encode() in library


def test_the_npu_constraints_pin_the_torch_that_it_requires(real_torch_npu):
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
