"""What the peers share: their settings, the model, the text, and a log in the form of raynpu's."""

import json
import os
import resource
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch


def settings():
    return SimpleNamespace(**json.loads(sys.argv[1]))


def language_model(job):
    from transformers import AutoConfig, AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(AutoConfig.for_model(job.family, use_cache=False, **job.model))


class Windows(torch.utils.data.Dataset):
    def __init__(self, job):
        self.tokens = torch.from_numpy(np.fromfile(job.text, np.uint8)).long()
        self.length = job.seq_len

    def __len__(self):
        return 10**5

    def __getitem__(self, index):
        start = index * self.length % (len(self.tokens) - self.length)
        window = self.tokens[start : start + self.length]
        return {"input_ids": window, "labels": window}


def batches(job, samples=None, **options):
    samples = samples or Windows(job)
    sampler = torch.utils.data.DistributedSampler(samples)
    loader = torch.utils.data.DataLoader(samples, job.batch, sampler=sampler, drop_last=True, **options)
    while True:
        yield from loader
        sampler.set_epoch(sampler.epoch + 1)


def bind(job):
    """This rank's device, with its process group started."""
    device = torch.device(job.device, int(os.environ["LOCAL_RANK"])) if job.device != "cpu" else torch.device("cpu")
    if job.device != "cpu":
        getattr(torch, job.device).set_device(device)
    torch.distributed.init_process_group({"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}[job.device])
    return device


def append(path, **fields):
    with open(path, "a") as file:
        file.write(json.dumps({"time": time.time(), **fields}) + "\n")


def log(job, step, loss):
    if (step == 1 or step % job.log_every == 0) and int(os.environ.get("RANK", 0)) == 0:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        metrics = {"train/loss": float(loss), "perf/peak_memory_mb": peak}
        append(Path(job.folder, "metrics.jsonl"), step=step, **metrics)
