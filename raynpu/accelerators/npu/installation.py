"""What is installed on this node, found by reading files: where something is missing, `import torch` itself fails.

`root` is the top of the file system. Paths in environment variables are taken as they are.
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
    """Whether there is any sign of Ascend: devices, the driver, CANN or torch_npu."""
    return bool(device_files(root) or driver_version(root) or cann_home(root) or package("torch_npu"))


def versions(root: Path = ROOT) -> dict[str, str]:
    """The version of each thing that should be the same on all nodes, or "absent"."""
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
    """The CANN that the environment names, else one in a standard place."""
    named = [Path(os.environ["ASCEND_HOME_PATH"])] if os.environ.get("ASCEND_HOME_PATH") else []
    standard = [prefix / name for prefix in _cann_prefixes(root) for name in ("cann", "ascend-toolkit/latest")]
    return next(filter(os.path.isdir, named + standard), None)


def cann_version(home: Path) -> str | None:
    files = [*home.glob("*-linux/ascend_toolkit_install.info"), home / "ascend_toolkit_install.info"]
    return next(filter(None, (_setting(file, "version") for file in files)), None)


def set_env_script(home: Path) -> Path:
    """CANN 8.5 and later keep it in their folder; earlier versions beside it."""
    beside = home.parent / "set_env.sh"
    if os.path.exists(beside) and not os.path.exists(home / "set_env.sh"):
        return beside
    return home / "set_env.sh"


def gpu_build(torch: metadata.Distribution) -> str | None:
    """Such as "CUDA 13.0". The package's version does not tell: PyPI's CUDA build has no +cu suffix."""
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
    """Whether the installed torch_npu can switch its task queue off for a while."""
    torch_npu = package("torch_npu")
    return torch_npu is not None and Version(torch_npu.version).release >= (2, 14)
