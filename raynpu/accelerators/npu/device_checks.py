"""The checks that `raynpu doctor` makes of the NPU driver, the chips' health and their visibility."""

import os
import re
from collections import Counter
from pathlib import Path

from raynpu.accelerators.check import Check
from raynpu.accelerators.npu import installation
from raynpu.accelerators.npu.smi import Chip

MASK = "ASCEND_RT_VISIBLE_DEVICES"


def check_driver(root: Path) -> Check:
    version = installation.driver_version(root)
    devices = installation.device_files(root)
    mount = "in a container, mount /usr/local/Ascend/driver"
    if not devices and not version:
        return Check("driver", "fail", "not found", f"Install the Ascend driver and firmware; {mount} and the devices.")
    if not devices:
        fix = "Reboot, or reinstall the driver if the kernel has changed; in a container, pass /dev/davinci* in."
        return Check("driver", "fail", f"{version} is installed, but there is no /dev/davinci device", fix)
    if closed := [device for device in devices if not os.access(device, os.R_OK | os.W_OK)]:
        fix = "Add this user to the group that owns the devices (usually HwHiAiUser) and log in again."
        return Check("driver", "fail", f"this user may not open {closed[0]}", fix)
    if not version:
        detail = "there are devices, but no driver/version.info"
        return Check("driver", "warn", detail, f"Reinstall the driver; {mount}.")
    return Check("driver", "ok", f"{version}, devices: {len(devices)}")


def check_health(chips: list[Chip]) -> Check:
    unhealthy = [chip for chip in chips if not chip.healthy]
    if not unhealthy:
        kinds = Counter(chip.name for chip in chips)
        return Check("chip health", "ok", ", ".join(f"{count} x {name}" for name, count in kinds.items()))
    return Check(
        "chip health",
        "warn" if all(chip.health == "Warning" for chip in unhealthy) else "fail",
        ", ".join(f"{chip.label}: {chip.health}" for chip in unhealthy),
        f"Read the fault with `npu-smi info -t health -i {unhealthy[0].npu_id} -c {unhealthy[0].chip_id}`; "
        f"until it is mended, leave the chip out of {MASK}.",
    )


def check_mask(chip_count: int) -> Check:
    """Checks ASCEND_RT_VISIBLE_DEVICES. With a bad value torch_npu silently sees fewer chips, or none."""
    name = "visible devices"
    mask = os.environ.get(MASK)
    if mask is None:
        return Check(name, "ok", f"{MASK} is unset, so no chip is hidden")
    if not mask:
        return Check(name, "fail", f"{MASK} is empty, which hides every chip", f"Unset {MASK}.")
    if not re.fullmatch(r"[0-9]{1,4}(,[0-9]{1,4})*", mask):
        return Check(name, "fail", f"{MASK}={mask!r} is not a list of ids", "Use digits and commas only, as in 0,1,2.")
    ids = [int(part) for part in mask.split(",")]
    unknown = [chip for chip in ids if chip >= chip_count]
    if unknown:
        problem = f"names device {unknown[0]}, but the node has {chip_count}, with logical ids counted from 0"
    elif len(set(ids)) < len(ids):
        problem = "has a duplicate id, which hides every chip"
    elif ids != sorted(ids):
        problem = "is not in ascending order, which hides every chip"
    else:
        return Check(name, "ok", f"{MASK}={mask}")
    usable = ",".join(map(str, sorted(set(ids) - set(unknown))))
    return Check(name, "fail", f"{MASK}={mask} {problem}", f"Set {MASK}={usable}." if usable else f"Unset {MASK}.")


def check_ray_count(ray_npu_count: int, chip_count: int) -> Check:
    """Checks that the number of NPUs that Ray offers on this node agrees with the node's chips."""
    name = "Ray's NPU count"
    mask = os.environ.get(MASK)
    visible = min(chip_count, len(mask.split(","))) if mask else chip_count
    detail = f"Ray offers {ray_npu_count}; the node has {chip_count}"
    # A Ray worker's mask holds only its own chips, so a count above the mask's is no fault.
    if visible <= ray_npu_count <= chip_count:
        return Check(name, "ok", detail)
    fix = f"""Restart Ray on this node with `--resources='{{"NPU": {visible}}}'`."""
    return Check(name, "warn" if 0 < ray_npu_count < visible else "fail", detail, fix)
