"""Counts one step at the door of the emulated CANN, whoever's loop it is."""

import json
import os
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import raynpu
from benchmarks.counting.works import COUNTED_STEP


def count_a_step(path):
    """From one update to the next. Rank 0 writes the counts to `path`."""
    # The driver imports this file too, and has no emulated chip.
    from emulated_chip.recording import take_recording

    from benchmarks.counting.tally import PRODUCTS, Tally

    recording = []
    updates = 0

    def after_update(*_):
        nonlocal updates
        recording.extend(take_recording())
        # ZeRO updates its groups one by one.
        if updates and not any(call[0] in PRODUCTS for _, call in recording):
            return
        updates += 1
        if updates == COUNTED_STEP:
            hook.remove()
            if os.environ["RANK"] == "0":
                peak = {"peak_mb": torch.npu.max_memory_allocated() / 2**20}
                Path(path).write_text(json.dumps(Tally(recording).counts() | peak))
        recording.clear()
        torch.npu.reset_peak_memory_stats()

    hook = register_optimizer_step_post_hook(after_update)


class CountAStep(raynpu.Callback):
    def __init__(self, path):
        self.path = path

    def before_training(self, run):
        count_a_step(self.path)
