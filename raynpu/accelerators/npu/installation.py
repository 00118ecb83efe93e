"""Finds what is installed on this node by reading files, since `import torch` fails on an incomplete installation.

`root` is the top of the file system. It is not prepended to paths that come from environment variables.
"""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

from packaging.version import Version

ROOT = Path("/")
ABSENT = "absent"

_PACKAGES = ("torch", "torch_npu", "ray", "deepspeed", "transformers", "raynpu")


def is_ascend_node(root: Path = ROOT) -> bool:
    """Returns whether the node has any sign of Ascend: devices, the driver, CANN or torch_npu."""
    return bool(device_files(root) or driver_version(root) or cann_home(root) or package("torch_npu"))


def versions(root: Path = ROOT) -> dict[str, str]:
    """Returns the version of each component that should be the same on all nodes, or "absent" for a missing one."""
    home = cann_home(root)
    found = {
        "driver": driver_version(root),
        "cann": (cann_version(home) or "unknown") if home else None,
        "python": platform.python_version(),
    }
    for name in _PACKAGES:
        found[name] = installed.version if (installed := package(name)) else None
    return {name: version or ABSENT for name, version in found.items()}


def package(name: str) -> metadata.Distribution | None:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return None


def device_files(root: Path) -> list[Path]:
    return sorted(root.glob("dev/davinci[0-9]*"))


def driver_version(root: Path) -> str | None:
    prefix = _setting(root / "etc/ascend_install.info", "Driver_Install_Path_Param") or "/usr/local/Ascend"
    return _setting(root / prefix.lstrip("/") / "driver/version.info", "Version")


def cann_home(root: Path) -> Path | None:
    """Returns the CANN folder that ASCEND_HOME_PATH names, or else one in a standard place, or None."""
    named = [Path(os.environ["ASCEND_HOME_PATH"])] if os.environ.get("ASCEND_HOME_PATH") else []
    standard = [prefix / name for prefix in _cann_prefixes(root) for name in ("cann", "ascend-toolkit/latest")]
    return next(filter(os.path.isdir, named + standard), None)


def cann_version(home: Path) -> str | None:
    files = [*home.glob("*-linux/ascend_toolkit_install.info"), home / "ascend_toolkit_install.info"]
    return next(filter(None, (_setting(file, "version") for file in files)), None)


def set_env_script(home: Path) -> Path:
    """Returns the path of set_env.sh, which is inside CANN's folder from 8.5 on, and beside it in earlier versions."""
    beside = home.parent / "set_env.sh"
    if os.path.exists(beside) and not os.path.exists(home / "set_env.sh"):
        return beside
    return home / "set_env.sh"


def gpu_build(torch: metadata.Distribution) -> str | None:
    """Returns the GPU toolkit that torch was built for, such as "CUDA 13.0", or None for a CPU build."""
    # The package's version does not tell: PyPI's CUDA build has no +cu suffix.
    text = _read(Path(str(torch.locate_file("torch/version.py"))))
    match = re.search(r"""^(cuda|hip|xpu)\b[^=\n]*=\s*['"](.+)['"]""", text, re.MULTILINE)
    return f"{match[1].upper()} {match[2]}" if match else None


def _cann_prefixes(root: Path) -> list[Path]:
    return [root / "usr/local/Ascend", root / os.path.expanduser("~/Ascend").lstrip("/")]


def _setting(file: Path, key: str) -> str | None:
    match = re.search(rf"^{key}=(\S+)", _read(file), re.MULTILINE)
    return match[1] if match else None


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def can_pause_task_queue() -> bool:
    """Returns whether the installed torch_npu can switch its task queue off for a while.

    It goes by the version, because the answer decides TASK_QUEUE_ENABLE, which is set before torch_npu is imported.
    """
    torch_npu = package("torch_npu")
    return torch_npu is not None and Version(torch_npu.version).release >= (2, 14)
