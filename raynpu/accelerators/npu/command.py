"""Running a program that touches the NPU driver, and so may never return."""

import contextlib
import subprocess
from collections.abc import Mapping, Sequence


def run(
    arguments: Sequence[str], timeout_s: float, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Like `subprocess.run`, which would wait for ever on a process that is stuck in the driver and cannot die."""
    pipe = subprocess.PIPE
    process = subprocess.Popen(
        arguments, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=env, encoding="utf-8", errors="replace"
    )
    try:
        output, errors = process.communicate(timeout=timeout_s)
    except subprocess.TimeoutExpired:
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout=1)
        raise
    return subprocess.CompletedProcess(arguments, process.returncode, output, errors)
