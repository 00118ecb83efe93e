"""What a rank's exception is taken to mean."""

import errno

import pytest

from raynpu.training.failures import describe


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (RuntimeError("NPU out of memory. Tried to allocate 2.00 GiB"), "memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"), "memory"),
        (RuntimeError("NPU function error: aclrtMalloc, error code is 207001"), "memory"),
        (RuntimeError("rtMalloc failed, ErrCode=207001"), "memory"),
        (RuntimeError("EL0004: [PID: 7] Failed to allocate memory."), "memory"),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), "memory"),
        (MemoryError(), "memory"),
        (RuntimeError("EJ0001: Failed to initialize the HCCP process (PID:207001, Device:0)"), "busy"),
        (RuntimeError("[PID: 207001] Communication_Error_Get_Socket(EI0006)"), "peer"),
        (RuntimeError("EZ9999: Inner Error! (PID:207001, Device:0) error code is 507015"), "error"),
        (RuntimeError("shape '[4, 8]' is invalid for input of size 1207001"), "error"),
        (RuntimeError("Caught RuntimeError in DataLoader worker 0.\nRuntimeError: 207001 rows are left"), "error"),
        (RuntimeError("cannot decode 207001 in /data/code/207001.png"), "error"),
        (RuntimeError("cannot read PANEL0004, /scans/EL0004/a.png or EJ0001.png"), "error"),
        (RuntimeError("the tile DEI00021 is empty"), "error"),
        (KeyError("EL0004"), "error"),
        (ValueError("no answer to the question 'Why does my GPU run out of memory?'"), "error"),
        (FileNotFoundError(errno.ENOENT, "No such file or directory", "out of memory.txt"), "error"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_code_or_a_phrase_counts_only_where_the_runtime_reports_it(error, cause):
    failed = describe(error, step=1, has_stepped=False)
    assert failed.cause == cause
    assert failed.text.startswith("Out of memory.") == (cause == "memory")
