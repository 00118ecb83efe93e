"""The share of a step that each CPU-only form saves, on one core. One that saves under 5% is not worth its code."""

import statistics
import time
from contextlib import ExitStack
from dataclasses import replace

import torch

from benchmarks.contest import verdict
from benchmarks.throughput import PYTHIA_14M
from raynpu.accelerators.cpu import Cpu
from raynpu.config.loading import load_config
from raynpu.kernels.selection import cpu_kernels
from raynpu.tasks import create_task, section_types

STEPS_IN_A_ROUND = 8
PYTHIA_70M = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6, "num_attention_heads": 8}
TEXT = {"data": {"train": "builtin://python-docs", "seq_len": 256}}
IMAGES = {
    "task": "segmentation",
    "model.norm": "batch",
    "data": {"layout": "shapes", "crop_size": 160, "classes": None},
}
# Each work, with the forms that are meant for it.
WORKS = {
    "a large vocabulary": (TEXT | {"model.config": PYTHIA_14M | {"vocab_size": 50304}}, ["linear_cross_entropy"]),
    "a small vocabulary": (TEXT | {"model.config": PYTHIA_14M}, ["causal_attention"]),
    "Pythia-70M's layers": (TEXT | {"model.config": PYTHIA_70M}, ["linear"]),
    "a U-Net": (IMAGES, ["upsampled_conv3x3"]),
}


def timed_step(task, kernels, undo):
    model = task.build_model()
    samples = task.dataset("train")
    augment = task.data_spec.augment
    task.model_spec.apply_kernels(model, kernels, undo)
    if task.model_spec.channels_last:
        model.to(memory_format=torch.channels_last)
    batch = task.collate([augment(samples[index], index) if augment else samples[index] for index in range(4)])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)

    def step():
        started = time.perf_counter()
        sum(task.loss(model, batch).values()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - started

    return step


def cpu_forms(rounds):
    torch.set_num_threads(1)
    every = cpu_kernels("fp32")
    for work, (layer, forms) in WORKS.items():
        config = load_config([layer], section_types)
        for form in forms:
            print(f"\n{form}, with {work}")
            if getattr(every, form) is None:
                print("  not used on this processor")
                continue
            with ExitStack() as undo, Cpu(0, config.npu).tuned_allocator(favour_memory=False):
                steps = [timed_step(create_task(config), k, undo) for k in (every, replace(every, **{form: None}))]
                pairs = [[step() for step in steps] for _ in range(1 + rounds * STEPS_IN_A_ROUND)][1:]
            saved = statistics.median(1 - with_it / without for with_it, without in pairs)
            yield verdict("share of a step saved", saved, 0.05, higher_is_better=True)
