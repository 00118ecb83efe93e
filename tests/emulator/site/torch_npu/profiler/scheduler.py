"""Which steps are recorded."""

import torch


class Schedule:
    """Unlike torch's, this takes ``active`` before ``warmup``, and corrects values that are out of range."""

    def __init__(self, wait, active, warmup=0, repeat=0, skip_first=0, skip_first_wait=0):
        self.wait = max(wait, 0)
        self.active = max(active, 1)
        self.warmup = max(warmup, 0)
        self.repeat = max(repeat, 0)
        self.skip_first = max(skip_first, 0)
        self.skip_first_wait = skip_first_wait

    def __call__(self, step):
        return torch.profiler.schedule(**vars(self))(step)
