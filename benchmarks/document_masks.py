"""How a pass's memory grows with the context under document masks, on a CPU, beside transformers' dense mask.

The model is narrow, so that attention dominates. Each row is two documents, the longer three quarters of it.
"""

import math
from contextlib import ExitStack
from itertools import accumulate

import numpy as np
import torch

from benchmarks.contest import verdict
from raynpu.config.loading import load_config
from raynpu.data.text.packing import Packed
from raynpu.kernels.selection import cpu_kernels
from raynpu.tasks import create_task, section_types

CONTEXTS = (2048, 4096, 8192)
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
WORKS = {"Qwen3": ("qwen3", {}), "Mistral, with a window of 512": ("mistral", {"sliding_window": 512})}


def peak_bytes(family, fields, tokens, is_packed, fused_ops=True):
    """The most that torch's allocator holds in a forward and backward pass of one row, also within an operator."""
    data = {"train": "builtin://python-docs", "seq_len": tokens, "document_mask": is_packed}
    task = create_task(
        load_config([{"model": {"family": family, "config": SIZES | fields}, "data": data}], section_types)
    )
    model = task.build_model()
    row = np.arange(tokens + 1) % 256
    batch = task.collate([Packed(row[:-1], row[1:], np.array([0, tokens // 4])) if is_packed else row])
    with ExitStack() as undo:
        if fused_ops:
            task.model_spec.apply_kernels(model, cpu_kernels("fp32"), undo)
        with torch.profiler.profile(profile_memory=True) as profile:
            task.loss(model, batch)["tokens"].backward()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))


def document_masks(rounds):
    """Allocations are the same in every round, so one is enough."""
    torch.set_num_threads(1)
    for work, (family, fields) in WORKS.items():
        print(f"\n{work}: peak MB at {', '.join(f'{tokens:,}' for tokens in CONTEXTS)} tokens")
        peaks = {}
        for name, fused_ops in (("raynpu", True), ("a dense mask", False)):
            peaks[name] = [peak_bytes(family, fields, tokens, True, fused_ops) / 2**20 for tokens in CONTEXTS]
            print(f"  {name:28}{''.join(f'{peak:10,.1f}' for peak in peaks[name])}")
        power = math.log(peaks["raynpu"][-1] / peaks["raynpu"][0], CONTEXTS[-1] / CONTEXTS[0])
        yield verdict("power of the context", power, 1.1)
