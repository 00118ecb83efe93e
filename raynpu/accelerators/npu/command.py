"""Runs programs that use the NPU driver, and so may hang."""

import contextlib
import subprocess
from collections.abc import Mapping, Sequence


def run(
    arguments: Sequence[str], timeout_s: float, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Runs a program and captures its output. On a timeout, kills it and raises `subprocess.TimeoutExpired`."""
    pipe = subprocess.PIPE
    process = subprocess.Popen(
        arguments, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=env, encoding="utf-8", errors="replace"
    )
    try:
        output, errors = process.communicate(timeout=timeout_s)
    except subprocess.TimeoutExpired:
        process.kill()
        # A process that is stuck in the driver cannot die, and `subprocess.run` would wait for it for ever.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout=1)
        raise
    return subprocess.CompletedProcess(arguments, process.returncode, output, errors)
