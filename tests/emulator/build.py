"""Builds the parts of the emulator that are not committed: the C++ library and the package's metadata."""

import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"

METADATA = """\
Metadata-Version: 2.1
Name: torch_npu
Version: 2.14.0
"""

ENTRY_POINTS = """\
[torch.backends]
torch_npu = torch_npu:_autoload

[torch_dynamo_backends]
npu = torch_npu.dynamo:_npu_backend_entrypoint
"""


@dataclass(frozen=True)
class Installation:
    library: Path
    metadata_folder: Path
    ascend_home: Path


@functools.cache
def installation() -> Installation:
    """Build once for these sources and this torch, and reuse the result from then on."""
    folder = Path.home() / ".cache" / "raynpu-tests" / f"npu-{_fingerprint()}"
    installed = Installation(folder / "libemulated_npu.so", folder / "site", folder / "ascend-toolkit")
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "build.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # The library comes last, so that its presence means a complete build.
        if not installed.library.exists():
            installed.ascend_home.mkdir(exist_ok=True)
            _write_metadata(installed.metadata_folder)
            _compile(installed.library)
    return installed


def _fingerprint() -> str:
    """The library uses torch's internals, so it is good for one version of torch only."""
    digest = hashlib.sha256()
    for source in [Path(__file__), *sorted(SOURCES.iterdir())]:
        digest.update(source.read_bytes())
    return f"torch{importlib.metadata.version('torch')}-{digest.hexdigest()[:16]}"


def _write_metadata(folder: Path) -> None:
    dist_info = folder / "torch_npu-2.14.0.dist-info"
    dist_info.mkdir(parents=True, exist_ok=True)
    (dist_info / "METADATA").write_text(METADATA)
    (dist_info / "entry_points.txt").write_text(ENTRY_POINTS)
    (dist_info / "top_level.txt").write_text("torch_npu\n")


def _compile(library: Path) -> None:
    """Call the compiler directly: torch's extension builder would import torch into the calling process."""
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    unfinished = library.with_suffix(".partial")
    command = [
        os.environ.get("CXX", "c++"),
        *("-std=c++20", "-O0", "-g0", "-shared", "-fPIC"),
        *("-isystem", torch_folder / "include"),
        SOURCES / "library.cpp",
        *("-L", torch_folder / "lib", "-lc10", "-ltorch_cpu"),
        *("-o", unfinished),
    ]
    compiler = subprocess.run(command, capture_output=True, text=True)
    if compiler.returncode != 0:
        raise RuntimeError(f"The emulated NPU did not compile:\n{compiler.stderr}")
    unfinished.rename(library)
