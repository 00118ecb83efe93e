"""The settings of nanoGPT's CPU recipe as a plain loop: one process on all cores, with GPT-2 blocks and no biases."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.peers.common import log, settings

WIDTH = 128
HEADS = 4
LAYERS = 4
CONTEXT = 64
BATCH = 12
WARMUP = 100


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Sequential(nn.LayerNorm(WIDTH, bias=False), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        down = nn.Linear(4 * WIDTH, WIDTH, bias=False)
        self.feed = nn.Sequential(nn.LayerNorm(WIDTH, bias=False), up, nn.GELU(), down)

    def forward(self, hidden):
        heads = self.mix(hidden).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed(hidden)


job = settings()
symbols, text = np.unique(np.fromfile(job.text, np.uint8), return_inverse=True)
windows = torch.from_numpy(text[: len(text) * 9 // 10]).unfold(0, CONTEXT + 1, 1)
tokens = nn.Embedding(len(symbols), WIDTH)
places = nn.Embedding(CONTEXT, WIDTH)
body = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
parameters = [tokens.weight, places.weight, *body.parameters()]
matrices = [nn.init.normal_(parameter, std=0.02) for parameter in parameters if parameter.ndim == 2]
groups = [{"params": matrices, "weight_decay": 0.1}, {"params": [p for p in parameters if p.ndim < 2]}]
optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0, fused=True)
for step in range(1, job.steps + 1):
    decay = (1 + math.cos(math.pi * (step - WARMUP) / (job.steps - WARMUP))) / 2
    for group in optimizer.param_groups:
        group["lr"] = 1e-3 * step / WARMUP if step < WARMUP else 1e-4 + 9e-4 * decay
    batch = windows[torch.randint(len(windows), (BATCH,))]
    logits = body(tokens(batch[:, :-1]) + places.weight) @ tokens.weight.T
    loss = functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(parameters, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    log(job, step, loss.detach())
