"""Each test starts from a healthy made-up node and breaks one thing on it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from raynpu.accelerators.npu.node_checks import check_node, compare_versions, is_ascend_node, versions
from tests.support.ascend.samples import smi_info

MASK = "ASCEND_RT_VISIBLE_DEVICES"


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


class Node:
    def __init__(self, root: Path):
        self.root = root
        self.site = root / "site-packages"
        self.cann = root / "usr/local/Ascend/cann"
        self.driver = root / "usr/local/Ascend/driver"

    def install(self, name, version, code="", requires=""):
        write(self.site / name / "__init__.py", code)
        requirement = f"Requires-Dist: {requires}\n" if requires else ""
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requirement}"
        write(self.site / f"{name}-0.dist-info/METADATA", metadata)

    def install_torch(self, version="2.14.0+cpu", cuda=None, devices=2):
        self.install("torch", version, f"class npu:\n    device_count = lambda: {devices}")
        write(self.site / "torch/version.py", f"cuda: Optional[str] = {cuda!r}\nhip: Optional[str] = None\n")

    def problems(self, quick=True, ray_npu_count=2, **options):
        """The checks that are not ok, each as one line."""
        found = [c for c in check_node(quick, ray_npu_count, root=self.root, **options) if c.status != "ok"]
        assert all(check.fix and "\n" not in check.fix + check.detail for check in found)
        return [f"{check.status} {check.name}: {check.detail} -> {check.fix}" for check in found]

    def problem(self, **options):
        (only,) = self.problems(**options)
        return only


@pytest.fixture
def bare_node(tmp_path, monkeypatch, fake_smi):
    for name in (MASK, "ASCEND_HOME_PATH", "ASCEND_OPP_PATH", "LD_LIBRARY_PATH", "TORCH_DEVICE_BACKEND_AUTOLOAD"):
        monkeypatch.delenv(name, raising=False)
    return Node(tmp_path / "root")


@pytest.fixture
def node(bare_node, monkeypatch, fake_smi):
    node = bare_node
    for name in ("davinci0", "davinci1", "davinci_manager"):
        write(node.root / "dev" / name)
    write(node.driver / "version.info", "Version=25.2.0\nInnerversion=V100\n")
    write(node.cann / "aarch64-linux/ascend_toolkit_install.info", "innerversion=V100\nversion=9.1.0\n")
    for name in ("set_env.sh", "lib64/libhccl.so", "opp/version.info"):
        write(node.cann / name)
    for name, folder in (("ASCEND_HOME_PATH", ""), ("ASCEND_OPP_PATH", "opp"), ("LD_LIBRARY_PATH", "lib64")):
        monkeypatch.setenv(name, str(node.cann / folder))
    node.install_torch()
    node.install("torch_npu", "2.14.0", requires="torch==2.14.0.*")
    for name in ("absl-py", "attrs", "cffi", "decorator"):
        write(node.site / f"{name.replace('-', '_')}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1\n")
    monkeypatch.syspath_prepend(node.site)
    fake_smi(smi_info("OK", "OK"))
    return node


def hide_other_packages(monkeypatch, *keep):
    standard = [entry for entry in sys.path if entry.startswith(sys.base_prefix) and "-packages" not in entry]
    monkeypatch.setattr(sys, "path", [*map(str, keep), *standard])


def test_a_healthy_node(node):
    checks = check_node(False, 2, root=node.root)
    assert {check.status for check in checks} == {"ok"}
    assert (len(checks), checks[-1].detail) == (11, "visible NPUs: 2")
    assert versions(node.root).items() >= {"driver": "25.2.0", "cann": "9.1.0", "torch_npu": "2.14.0"}.items()


@pytest.mark.parametrize(
    "sign",
    ["dev/davinci3", "usr/local/Ascend/driver/version.info", "usr/local/Ascend/ascend-toolkit/latest/x", "torch_npu"],
)
def test_any_one_sign_makes_an_ascend_node(bare_node, monkeypatch, sign):
    hide_other_packages(monkeypatch, bare_node.site)
    assert not is_ascend_node(bare_node.root)
    if sign == "torch_npu":
        bare_node.install("torch_npu", "2.14.0")
    else:
        write(bare_node.root / sign, "Version=25.2.0")
    assert is_ascend_node(bare_node.root)


@pytest.mark.parametrize(
    ("driver", "cann", "said"),
    [
        ("25.0.rc1", "8.5.0", None),
        ("25.3.0", "9.2.0", None),
        ("23.0.0", "9.0.0", "fail releases: CANN 9.0 needs driver 25.0 or later, not 23.0"),
        ("25.2.1", "9.2.0", "fail releases: CANN 9.2 needs driver 25.3 or later, not 25.2"),
        ("25.3.0", "8.2.RC1", "fail releases: torch_npu 2.14.0 takes CANN 8.5 to 9.2, not CANN 8.2"),
        ("26.0.0", "10.0.0", "warn releases: CANN 10.0 is unknown"),
    ],
)
def test_releases_that_huawei_does_not_list_together(node, driver, cann, said):
    write(node.driver / "version.info", f"Version={driver}\n")
    write(node.cann / "aarch64-linux/ascend_toolkit_install.info", f"version={cann}\n")
    assert [problem[: len(said or "")] for problem in node.problems()] == ([said] if said else [])


def test_a_package_that_canns_compiler_imports_is_missed(node, monkeypatch):
    hide_other_packages(monkeypatch, node.site)
    shutil.rmtree(node.site / "decorator-1.dist-info")
    assert "decorator missing" in node.problem() and "pip install decorator`" in node.problem()


def test_driver_faults(node):
    (node.driver / "version.info").rename(node.root / "version.info")
    assert node.problem().startswith("warn driver: there are devices, but no driver/version.info")
    shutil.rmtree(node.root / "dev")
    assert node.problem().startswith("fail driver: not found")
    write(node.root / "etc/ascend_install.info", "Driver_Install_Path_Param=/opt/npu\n")
    write(node.root / "opt/npu/driver/version.info", "Version=25.3.0\n")
    assert node.problem().startswith("fail driver: 25.3.0 is installed, but there is no /dev/davinci")


def test_devices_that_this_user_may_not_open(node):
    (node.root / "dev/davinci0").chmod(0)
    code = (
        "import os, pathlib; from raynpu.accelerators.npu.device_checks import check_driver\n"
        "if os.getuid() == 0: os.setuid(65534)\n"  # root may open anything
        "print(check_driver(pathlib.Path()))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=node.root, text=True)
    assert "status='fail', detail='this user may not open dev/davinci0'" in printed


@pytest.mark.parametrize(
    ("name", "value", "start", "cause"),
    [
        ("ASCEND_HOME_PATH", "", "fail", "set_env.sh was not sourced"),
        ("ASCEND_HOME_PATH", "/no/such/cann", "fail", "/no/such/cann does not exist"),
        ("ASCEND_OPP_PATH", "", "fail", "ASCEND_OPP_PATH is unset"),
        ("LD_LIBRARY_PATH", "", "warn", "libhccl.so is not on LD_LIBRARY_PATH"),
    ],
)
def test_cann_not_sourced(node, monkeypatch, name, value, start, cause):
    monkeypatch.setenv(name, value)
    problem = node.problem()
    assert problem.startswith(f"{start} CANN: 9.1.0")
    assert cause in problem
    assert f"source {node.cann}/set_env.sh" in problem


def test_older_cann_keeps_its_script_one_folder_up(node):
    toolkit = node.cann.with_name("ascend-toolkit")
    write(toolkit / "set_env.sh")
    (node.cann / "set_env.sh").unlink()
    node.cann.rename(toolkit / "latest")
    assert f"source {toolkit}/set_env.sh" in node.problem()


def test_cann_without_a_version(node):
    shutil.rmtree(node.cann / "aarch64-linux")
    assert node.problem().startswith("warn CANN: unknown version")


def test_torch_npu_without_cann(node):
    shutil.rmtree(node.cann)
    cann, torch_npu = node.problems()
    assert cann.startswith("fail CANN: not found")
    assert torch_npu.startswith("fail torch_npu: 2.14.0 is installed without CANN")


@pytest.mark.parametrize(
    ("name", "problem"),
    [("torch_npu", "fail torch_npu: not installed"), ("torch", "but torch is not installed")],
)
def test_a_missing_package(node, monkeypatch, name, problem):
    hide_other_packages(monkeypatch, node.site)
    shutil.rmtree(node.site / f"{name}-0.dist-info")
    assert problem in node.problem()
    assert versions(node.root)[name] == "absent"


def test_torch_outside_the_pin(node):
    node.install_torch("2.14.1")
    assert node.problem().startswith("fail torch pairing: torch_npu 2.14.0 needs torch==2.14.0.*, but torch is 2.14.1")


def test_without_a_pin_the_minor_versions_must_agree(node):
    node.install("torch_npu", "2.13.0.post1")
    assert "needs torch==2.13.*" in node.problem()


def test_a_cuda_build_without_a_suffix(node):
    node.install_torch("2.14.0", cuda="13.0")
    assert node.problem().startswith("fail torch build: torch is a CUDA 13.0 build")


@pytest.mark.parametrize(
    ("health", "status"), [("Warning", "warn"), ("Alarm", "fail"), ("Critical", "fail"), ("UNKNOWN", "fail")]
)
def test_an_unhealthy_chip(node, fake_smi, health, status):
    fake_smi(smi_info("OK", health))
    assert node.problem().startswith(f"{status} chip health: NPU 1 chip 0: {health}")


def test_without_npu_smi_the_device_files_are_counted(node, fake_smi):
    fake_smi().unlink()
    assert node.problem().startswith("warn chip health: unknown: npu-smi is not on PATH")


@pytest.mark.parametrize(
    ("mask", "cause", "fix"),
    [
        ("1,0", "not in ascending order", f"Set {MASK}=0,1."),
        ("1,1", "duplicate id", f"Set {MASK}=1."),
        ("1,2", "names device 2, but the node has 2", f"Set {MASK}=1."),
        ("4,5", "names device 4", f"Unset {MASK}."),
        ("0, 1", "not a list of ids", "0,1,2."),
        ("", "hides every chip", f"Unset {MASK}."),
    ],
)
def test_a_bad_mask(node, monkeypatch, mask, cause, fix):
    monkeypatch.setenv(MASK, mask)
    problem = node.problem()
    assert problem.startswith("fail visible devices")
    assert cause in problem
    assert problem.endswith(fix)


@pytest.mark.parametrize(("count", "status"), [(0, "fail"), (1, "warn"), (3, "fail")])
def test_ray_counts_other_than_the_chips(node, count, status):
    assert node.problem(ray_npu_count=count).startswith(f"{status} Ray's NPU count: Ray offers {count}; the node has 2")


@pytest.mark.parametrize("count", [1, 2, None])
def test_a_mask_explains_a_lower_count(node, monkeypatch, count):
    monkeypatch.setenv(MASK, "1")
    assert node.problems(ray_npu_count=count) == []


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import os; os.kill(os.getpid(), 9)", "exit status -9"),
        ("raise RuntimeError('error code is 507033')", "-> 507033: the device did not start"),
        ("import torch; torch.npu.device_count = lambda: 0", "sees no NPU"),
    ],
)
def test_only_the_full_check_tries_the_import(node, code, cause):
    node.install("torch_npu", "2.14.0", code)
    assert node.problems(quick=True) == []
    assert cause in node.problem(quick=False)


def test_an_import_that_hangs(node):
    node.install("torch_npu", "2.14.0", "import time; time.sleep(60)")
    assert node.problem(quick=False, import_timeout_s=0.5).startswith("fail torch_npu import: no answer in 0.5 s")


@pytest.mark.thorough
@pytest.mark.slow
def test_the_real_wheel_without_cann(bare_node, real_torch_npu):
    env = os.environ | {"PYTHONPATH": str(real_torch_npu)}
    plain = subprocess.run([sys.executable, "-c", "import torch"], env=env, capture_output=True, text=True)
    assert plain.returncode == 1
    assert "Failed to load the backend extension: torch_npu" in plain.stderr

    code = (
        "import pathlib, sys; from raynpu.accelerators.npu.node_checks import check_node\n"
        "for c in check_node(root=pathlib.Path(sys.argv[1])): print(c.status, c.name, c.detail)\n"
        "assert not {'torch', 'torch_npu', 'ray'} & sys.modules.keys()"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, bare_node.root], env=env, text=True)
    assert "is installed without CANN, which makes even `import torch` fail" in printed
    assert "fail torch_npu import exit status 1: ImportError: libhccl.so" in printed


SAME = {"driver": "25.2.0", "cann": "9.1.0", "torch": "2.14.0+cpu", "torch_npu": "2.14.0", "deepspeed": "0.20.3"}


@pytest.mark.parametrize(
    ("change", "status", "detail"),
    [
        ({"torch": "2.14.0"}, "ok", "the same on every node"),
        (dict.fromkeys(["driver", "cann", "torch_npu"], "absent"), "ok", "the same on every node"),
        ({"cann": "8.5.0"}, "fail", "cann is 9.1.0 on a, b but 8.5.0 on c"),
        ({"driver": "24.1.0"}, "warn", "driver is 25.2.0 on a, b but 24.1.0 on c"),
        ({"deepspeed": "absent"}, "warn", "deepspeed is 0.20.3 on a, b but absent on c"),
    ],
)
def test_compare_versions(change, status, detail):
    check = compare_versions({"a": SAME, "b": SAME, "c": SAME | change})
    assert (check.status, check.detail) == (status, detail)
