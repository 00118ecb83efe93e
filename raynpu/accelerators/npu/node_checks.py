"""The part of `raynpu doctor` that runs on each Ascend node. It never imports torch."""

from collections.abc import Mapping
from pathlib import Path

from raynpu.accelerators.check import Check
from raynpu.accelerators.npu import device_checks, installation, smi, software_checks
from raynpu.accelerators.npu.installation import ABSENT, ROOT, is_ascend_node, versions

__all__ = ["check_node", "compare_versions", "is_ascend_node", "versions"]

_ASCEND_ONLY = ("driver", "cann", "torch_npu")
_MUST_MATCH = ("cann", "torch", "torch_npu", "ray", "raynpu")


def check_node(
    quick: bool = False, ray_npu_count: int | None = None, *, root: Path = ROOT, import_timeout_s: float = 180
) -> list[Check]:
    """Checks this node as this process's environment shows it. `quick` leaves out the trial import of torch_npu."""
    checks = [device_checks.check_driver(root), software_checks.check_cann(root), *software_checks.check_packages(root)]
    checks += software_checks.check_releases(root)
    if installation.cann_home(root):
        checks.append(software_checks.check_compiler_packages())
    if installation.package("triton-ascend"):
        checks.append(software_checks.check_triton())
    try:
        chips = smi.query_chips()
    except smi.SmiError as error:
        chip_count = len(installation.device_files(root))
        fix = "Make `npu-smi info` work for this user (it comes with the driver); health and telemetry need it."
        checks.append(Check("chip health", "warn", f"unknown: {error}", fix))
    else:
        chip_count = len(chips)
        checks.append(device_checks.check_health(chips))
    if chip_count:  # with no chips, the driver's check has already reported the cause
        checks.append(device_checks.check_mask(chip_count))
    if ray_npu_count is not None:
        checks.append(device_checks.check_ray_count(ray_npu_count, chip_count))
    if not quick and installation.package("torch_npu"):
        checks.append(software_checks.check_import(import_timeout_s))
    return checks


def compare_versions(nodes: Mapping[str, Mapping[str, str]]) -> Check:
    """Checks that the nodes' `versions()` agree. A node, such as a head, may lack the Ascend software altogether."""
    differences = {}
    for name in dict.fromkeys(name for found in nodes.values() for name in found):
        nodes_by_version: dict[str, list[str]] = {}
        for node, found in nodes.items():
            version = found.get(name, ABSENT).partition("+")[0]  # "+cpu" depends on where the wheel came from
            if version != ABSENT or name not in _ASCEND_ONLY:
                nodes_by_version.setdefault(version, []).append(node)
        if len(nodes_by_version) > 1:
            differences[name] = " but ".join(
                f"{version} on {_abbreviated(where)}" for version, where in nodes_by_version.items()
            )
    if not differences:
        return Check("versions", "ok", "the same on every node")
    return Check(
        "versions",
        "fail" if any(name in _MUST_MATCH for name in differences) else "warn",
        "; ".join(f"{name} is {text}" for name, text in differences.items()),
        f"Install the same {', '.join(differences)} on every node.",
    )


def _abbreviated(nodes: list[str]) -> str:
    return ", ".join(nodes[:3]) + (f" and {len(nodes) - 3} more" if len(nodes) > 3 else "")
