"""Checks that need a process on the emulated NPU. Starting torch is slow, so each process runs whole modules of them.

`tests/integration/ascend/test_emulator.py` starts them, as ``python -m tests.emulator.checks MODULE...``.
"""

import torch


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="npu")


def on_npu(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device="npu")


def counted(work):
    """What `work` asks of CANN."""
    from emulated_chip.recording import take_recording

    from benchmarks.counting.tally import Tally

    take_recording()
    work()
    return Tally(take_recording(goes_on=False)).counts()
