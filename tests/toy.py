"""A quick task with everything that makes sharding awkward, and with faults on request."""

import json
import os
import resource
import signal
import time
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel
from torch import nn

import raynpu

SYMBOLS = 11
LENGTH = 9


class ToyModel(nn.Module):
    """Odd sizes, a tied weight, a frozen layer and a buffer."""

    def __init__(self, width, dropout):
        super().__init__()
        self.embed = nn.Embedding(SYMBOLS, width)
        self.frozen = nn.Linear(width, 5).requires_grad_(False)
        self.hidden = nn.Linear(5, width)
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        self.out = nn.Linear(width, SYMBOLS)
        self.out.weight = self.embed.weight
        self.register_buffer("gain", torch.rand(width) / 4)

    def forward(self, symbols):
        values = self.embed(symbols)
        return self.out(self.dropout(self.norm(values + self.hidden(self.frozen(values).tanh()))) * self.gain)


class Fault(BaseModel):
    # raise, mistake, memory, kill, hang, freeze, stop, slow, nan, full_disk or slow_disk.
    kind: str
    # Counted in this process's training passes, from 1.
    at: int = 1
    until: int | None = None
    rank: int = 0
    # With a path, it strikes once, and leaves that file.
    once: str | None = None
    seconds: float = 0.05
    # With this, it strikes only on the NPU that has that id on its node.
    device_id: str | None = None


class ToyTask(raynpu.Task):
    class ModelConfig(BaseModel):
        width: int = 7
        dropout: float = 0.0
        unused: bool = False
        scalar: bool = False

    class DataConfig(BaseModel):
        samples: int = 50
        val_samples: int = 21
        salt: int = 0
        faults: list[Fault] = []
        # A sample whose loss is a thousand times the usual.
        poison: int | None = None
        # Training on it raises an error instead.
        poison_raises: bool = False
        # Each rank writes its environment to this path plus its number.
        environment_to: str | None = None
        # The same for a number from numpy's global generator.
        draw_to: str | None = None
        step_s: float = 0.0
        eval_s: float = 0.0

    passes = 0
    seed = None

    def build_model(self):
        model = ToyModel(self.config.model.width, self.config.model.dropout)
        if self.config.model.unused:
            model.spare = nn.Linear(3, 3)
        if self.config.model.scalar:
            model.temperature = nn.Parameter(torch.tensor(0.5))
            model.register_forward_hook(lambda model, _, logits: logits / model.temperature)
        return model

    def dataset(self, split):
        data = self.config.data
        count = {"train": data.samples, "val": data.val_samples}.get(split)
        return make_samples(count, data.salt + len(split), data.poison if split == "train" else None) if count else None

    def count_targets(self, batch):
        return {"symbols": int((batch["targets"] >= 0).sum())}

    def loss(self, model, batch):
        if self.config.data.poison_raises and batch["weight"].max() > 1:
            raise RuntimeError(f"the toy chokes on this sample, in process {os.getpid()}")
        total = summed_loss(model, batch)
        time.sleep(self.config.data.step_s if model.training else self.config.data.eval_s)
        # An engine may run a micro-batch more than once, with the same seed.
        self.passes += model.training and self.seed != torch.initial_seed()
        self.seed = torch.initial_seed()
        if self.passes == 1 and self.config.data.environment_to:
            write_environment(self.config.data.environment_to + os.environ["RANK"])
        if self.config.data.draw_to:
            Path(self.config.data.draw_to + os.environ["RANK"]).write_text(str(np.random.random()))
        for fault in self.config.data.faults if model.training else ():
            if fault.rank == int(os.environ["RANK"]) and fault.at <= self.passes <= (fault.until or fault.at):
                total = strike(fault, total)
        return {"symbols": total}


def make_samples(count, seed, poison=None):
    """Samples have from 1 to 9 targets, so that averaging averages would show."""
    generator = torch.Generator().manual_seed(seed)
    symbols = torch.randint(SYMBOLS, (count, LENGTH), generator=generator)
    targets = (symbols * 3 + 1) % SYMBOLS
    targets[torch.arange(LENGTH) > torch.randint(LENGTH, (count, 1), generator=generator)] = -100
    return [
        {
            "symbols": symbols[index],
            "targets": targets[index],
            "weight": torch.tensor(1000.0 if index == poison else 1.0),
        }
        for index in range(count)
    ]


def summed_loss(model, batch):
    logits = model(batch["symbols"]).float()
    losses = nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="none")
    return (losses.view(-1, LENGTH) * batch["weight"][:, None]).sum()


def write_environment(path):
    table = os.environ.get("RANK_TABLE_FILE")
    extra = {"rank table": table and Path(table).read_text()}
    Path(path).write_text(json.dumps(dict(os.environ) | extra))


def strike(fault, total):
    if fault.device_id and os.environ["ASCEND_RT_VISIBLE_DEVICES"].split(",")[total.device.index] != fault.device_id:
        return total
    if fault.once:
        if Path(fault.once).exists():
            return total
        Path(fault.once).touch()
    match fault.kind:
        case "raise":
            raise RuntimeError("the toy broke")
        case "mistake":
            raise TypeError("the toy is wrongly written")
        case "memory":
            torch.empty(2**60, dtype=torch.uint8)
        case "kill" | "freeze" | "stop":
            os.kill(os.getpid(), {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "stop": signal.SIGTERM}[fault.kind])
        case "hang":
            sleep_for_good()
        case "slow":
            time.sleep(fault.seconds)
        case "nan":
            return total * float("nan")
        case "slow_disk":
            os.fsync = lambda descriptor: sleep_for_good()
        case "full_disk":
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
    return total


def sleep_for_good():
    time.sleep(3600)
