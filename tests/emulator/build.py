"""Unpacks Huawei's wheel of torch_npu, and builds the emulated CANN for it. Both are kept in the user's cache."""

import compileall
import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
SOURCES = HERE / "cann"
SITE = HERE / "site"
CACHE = Path.home() / ".cache" / "raynpu-tests"
# All are names of one file, so that the loader maps it once.
_LIBRARIES = "ascendcl hccl opapi nnopbase acl_op_compiler acl_tdt_channel ge_runner graph msprofiler ascend_hal"
# These succeed and do nothing. Any other function that torch_npu links to fails by name.
_WITHOUT_EFFECT = """
aclInit aclAppLog aclSetCompileopt aclrtResetDevice aclrtDestroyStream aclrtDestroyStreamForce aclrtResetEvent
aclrtSetDeviceSatMode aclrtSetOpExecuteTimeOut aclrtSetOpWaitTimeout aclrtSetStreamFailureMode
aclrtSetStreamOverflowSwitch aclrtGetLastError aclrtPeekAtLastError aclprofSetConfig aclprofStop aclprofDestroyConfig
aclprofFinalize MsprofRegisterCallback HcclSetConfig HcclGroupStart HcclGroupEnd
"""
# So do these, which describe a compiled operator, so that it is the operator which fails.
_DESCRIBING = re.compile(r"acl(Create|Destroy|Set|Get)(Tensor|DataBuffer)|aclop(Create|Destroy|Set)Attr")
# No public source gives the signatures of these operators. Without them torch_npu takes their forerunners.
_ABSENT = {"TopkV2"}


@dataclass(frozen=True)
class Installation:
    # The folder with torch_npu in it, as pip would leave site-packages.
    packages: Path
    ascend_home: Path


@functools.cache
def installation() -> Installation:
    """Builds once for these sources, this wheel and this torch, and reuses the result from then on."""
    wheel = _wheel()
    packages = CACHE / wheel.stem
    home = CACHE / f"cann-{_fingerprint(wheel)}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "build.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for folder, make in (
            (packages, functools.partial(_unpack, wheel)),
            (home, functools.partial(_build, packages)),
        ):
            if not folder.exists():
                make(unfinished := folder.with_name(f"{folder.name}.{os.getpid()}"))
                unfinished.rename(folder)
    return Installation(packages, home)


def _wheel() -> Path:
    """Each release of torch_npu takes one of torch."""
    release = ".".join(importlib.metadata.version("torch").split(".")[:2])
    folder = Path(os.environ.get("RAYNPU_TEST_WHEELS") or HERE.parents[1] / ".venv/wheels")
    if wheels := sorted(folder.glob(f"torch_npu-{release}.*.whl")):
        return wheels[-1]
    raise FileNotFoundError(
        f"The emulated NPU needs the wheel of torch_npu {release} in {folder}. Run `make npu-wheel`."
    )


def _fingerprint(wheel: Path) -> str:
    digest = hashlib.sha256(f"{wheel.name} {importlib.metadata.version('torch')}".encode())
    for source in [Path(__file__), *sorted(SOURCES.iterdir()), *sorted(SITE.rglob("*.py"))]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _unpack(wheel: Path, folder: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    # Where Python may not write bytecode, every rank would compile the package again.
    compileall.compile_dir(folder, quiet=2)


def _build(packages: Path, home: Path) -> None:
    # torch_npu refuses a home without these.
    for name in ("lib64", "runtime", "compiler", "opp"):
        (home / name).mkdir(parents=True)
    torch = Path(importlib.util.find_spec("torch").origin).parent
    headers = packages / "torch_npu/include"
    includes = [f"-I{folder}" for folder in (SOURCES, headers, headers / "third_party/acl/inc", torch / "include")]
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", "-fPIC", *includes]
    is_cuda_build = (torch / "lib/libtorch_cuda.so").exists()
    sources = [source for source in SOURCES.glob("*.cpp") if is_cuda_build or source.name != "cuda_torch.cpp"]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        operators = pool.submit(_run, sys.executable, "-m", "emulated_chip.entry_points", PYTHONPATH=str(SITE))
        objects = list(pool.map(functools.partial(_compile, compiler), sources))
    written = _run("nm", "--defined-only", "--format=just-symbols", *objects).split()
    generated = home / "entry_points.cpp"
    generated.write_text(_entry_points(packages / "torch_npu/lib/libtorch_npu.so", operators.result(), written))
    library = home / "lib64/libemulated_cann.so"
    linking = ["-shared", "-Wl,-Bsymbolic", "-o", library, f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10"]
    _run(*compiler, "-O0", generated, *objects, *linking)
    for name in _LIBRARIES.split():
        library.with_name(f"lib{name}.so").symlink_to(library.name)


def _compile(compiler: list[str], source: Path) -> Path:
    """An object outlasts a build, so that a change to an operator compiles only the entry points."""
    texts = [" ".join(compiler).encode(), *(path.read_bytes() for path in (source, *sorted(SOURCES.glob("*.h"))))]
    target = CACHE / f"{source.stem}-{hashlib.sha256(b''.join(texts)).hexdigest()[:16]}.o"
    if not target.exists():
        _run(*compiler, "-c", source, "-o", unfinished := target.with_suffix(".partial"))
        unfinished.rename(target)
    return target


def _entry_points(torch_npu: Path, operators: str, written: list[str]) -> str:
    """Every operator of the wheel must exist, since torch_npu silently takes another way around one that does not."""
    known = set(re.findall(r"aclnn(\w+)GetWorkspaceSize", operators)) | _ABSENT
    called = {name.decode() for name in re.findall(rb"aclnn(\w+)GetWorkspaceSize\0", torch_npu.read_bytes())}
    linked = _run("nm", "--dynamic", "--undefined-only", "--format=just-symbols", torch_npu).split()
    lacking = {name for name in linked if re.match(r"acl|rt[A-Z]|Hccl|Msprof", name)}
    lacking |= {f"aclnn{name}{half}" for name in called - known for half in ("", "GetWorkspaceSize")}
    without_effect = {*_WITHOUT_EFFECT.split(), *filter(_DESCRIBING.match, lacking)} - set(written)
    lacking -= {*written, *without_effect}
    lines = [f'int {name}() {{ return emulator_lacks("{name}"); }}' for name in sorted(lacking)]
    lines += [f"int {name}() {{ return 0; }}" for name in sorted(without_effect)]
    return "\n".join(['#include "operators.h"', 'extern "C" {', operators, *lines, "}"])


def _run(*command: object, **variables: str) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | variables)
    if done.returncode:
        raise RuntimeError(f"The emulated CANN did not build:\n{done.stdout}{done.stderr}")
    return done.stdout
