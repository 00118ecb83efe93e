"""Fixtures for the tests of Ascend's tools and of the emulated NPU."""

from collections.abc import Callable
from pathlib import Path

import pytest

from tests import emulator
from tests.support.fork_server import ForkServer
from tests.support.runs import Trainer


@pytest.fixture(scope="session")
def real_torch_npu() -> Path:
    """A folder with Huawei's wheel unpacked in it, as pip would leave site-packages."""
    return emulator.installation().packages


@pytest.fixture(scope="session")
def npu_forks(isolated_environment):
    forks = ForkServer("npu", emulator.environment(8))
    yield forks
    forks.end()


@pytest.fixture
def on_npus(npu_forks, tmp_path):
    """As `train`, on emulated NPUs."""
    yield Trainer(npu_forks, tmp_path / "npu")
    npu_forks.variables.clear()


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
