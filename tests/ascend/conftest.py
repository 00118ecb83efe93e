import os
import zipfile
from collections.abc import Callable
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_torch_npu(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A folder with Huawei's wheel unpacked in it, as pip would leave site-packages."""
    folder = os.environ.get("RAYNPU_TEST_WHEELS")
    if not folder:
        pytest.skip("RAYNPU_TEST_WHEELS does not name a folder with the torch_npu wheel")
    wheels = sorted(Path(folder).glob("torch_npu-*.whl"))
    assert wheels, f"RAYNPU_TEST_WHEELS={folder} holds no torch_npu wheel"
    unpacked = tmp_path_factory.mktemp("real_torch_npu")
    with zipfile.ZipFile(wheels[-1]) as wheel:
        wheel.extractall(unpacked)
    return unpacked


@pytest.fixture
def fake_smi(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Callable[..., Path]:
    """Puts an npu-smi on PATH that prints `info` and `mapping` (failing for one not given), or runs `script`."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))

    def install(info: str | None = None, mapping: str | None = None, script: str = "") -> Path:
        for name, text in (("info", info), ("info-m", mapping)):
            if text is not None:
                (folder / name).write_text(text)
        program = folder / "npu-smi"
        body = script or f'exec cat "{folder}/$1$2"'
        program.write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{body}\n")
        program.chmod(0o755)
        return program

    return install
