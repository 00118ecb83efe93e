"""What torch_npu has asked of the emulated CANN."""

import torch

from emulated_chip.memory import decode
from emulated_chip.runtime import library


def take_recording(goes_on=True):
    """Each stream and call since the last time, or nothing at the first. The tensors in it are not to be read."""
    # Asking for a stream's handle empties torch_npu's task queue, without a wait for the device.
    assert torch.npu.current_stream().npu_stream
    return decode(library().emulator_take_recording(goes_on).decode())
