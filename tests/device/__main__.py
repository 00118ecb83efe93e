"""Checks training on this machine's GPU or NPU, and writes one report. It needs no network, Ray or MLflow."""

# Only the standard library up here: the other packages may have yet to be unpacked.
import argparse
import importlib.metadata
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


def is_installed(name):
    return any(importlib.metadata.distributions(name=name))


def supply_packages(folder):
    """Unpacks what is missing from `.wheels` into a scratch folder, and leaves the environment as it is."""
    if absent := [name for name in ("torch", "transformers") if not is_installed(name)]:
        sys.exit(f"{sys.executable} has no {absent[0]}. Name a Python that has, as in: make test-device PYTHON=python3")
    names = [line for line in (HERE / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    if missing := [name for name in names if not is_installed(name)]:
        install = ["install", "--quiet", "--no-index", "--find-links", ROOT / ".wheels", "--target", folder]
        if subprocess.run([sys.executable, "-m", "pip", *install, *missing], capture_output=True).returncode:
            version = f"{sys.version_info.major}.{sys.version_info.minor}"
            sys.exit(
                f"{sys.executable} lacks {', '.join(missing)}, and pip cannot take them from .wheels. Where there is a "
                f"network, run\n  make device-wheels DEVICE_PYTHON={version} DEVICE_ARCH={os.uname().machine}\n"
                "and bring that folder along."
            )
    sys.path.insert(0, str(folder))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), str(folder), os.environ.get("PYTHONPATH")]))


def main():
    started = time.monotonic()
    parser = argparse.ArgumentParser(prog="make test-device", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path(os.environ.get("OUT", "."), "device-report.json"))
    parser.add_argument("--seconds", type=float, default=540, help="what has not ended by then is reported as such")
    parser.add_argument("--only", nargs="+", default=[], metavar="CHECK", help="as the report names them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="raynpu-") as scratch:
        supply_packages(Path(scratch, "packages"))
        os.environ |= {"RAYNPU_CACHE": f"{scratch}/cache", "HF_HUB_OFFLINE": "1"}
        from tests.device.checks import run_checks

        return run_checks(Path(scratch), options.report, started + options.seconds, options.only)


sys.exit(main())
