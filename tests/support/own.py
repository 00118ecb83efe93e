"""Tasks, callbacks and optimizers as users write them."""

import copy
import json
import os
import random
import signal
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import raynpu
from tests.toy import ToyTask


class Noisy(torch.utils.data.Dataset):
    def __init__(self, points):
        self.points = points

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        noise = torch.tensor([random.random(), np.random.rand(), torch.rand(()), 0], dtype=torch.float32)
        return self.points[index] + noise, (self.points[index].sum() > 0).long()


class Augmented(raynpu.Task):
    def build_model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Dropout(self.config.model.get("dropout", 0.0)), nn.Linear(8, 2))

    def dataset(self, split):
        parts = torch.utils.data.random_split(torch.randn(20, 4), [12, 8])
        return Noisy(parts[split == "val"]) if split != "test" else None

    def count_targets(self, batch):
        return {"labels": len(batch[1])}

    def loss(self, model, batch):
        return {"labels": nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum")}


class Routed(nn.Module):
    """Only the samples that need a branch take it, and a pass without any skips it."""

    def __init__(self):
        super().__init__()
        self.branch = nn.Linear(4, 4)
        self.recomputed = nn.Linear(4, 4)
        self.out = nn.Linear(4, 2)

    def forward(self, points):
        chosen = points[:, 3] > 1
        if chosen.any():
            points = points + chosen[:, None] * self.branch(points)
        if self.training:
            return self.out(
                checkpoint(self.recomputed, points + torch.zeros(1, requires_grad=True), use_reentrant=True)
            )
        return self.out(self.recomputed(points))


class Branching(Augmented):
    def build_model(self):
        return Routed()


class TwoTerms(Augmented):
    def count_targets(self, batch):
        return {"labels": len(batch[1]), "size": 2 * len(batch[1])}

    def loss(self, model, batch):
        return super().loss(model, batch) | {"size": 0.1 * model(batch[0]).square().sum()}


class Scaled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.scale = nn.Parameter(torch.full([1], 3.0))

    def forward(self, *arguments, **options):
        return self.inner(*arguments, **options) * self.scale


class ChangedLlama(raynpu.LanguageModelTask):
    """Wraps one module, and reads, writes and copies stock weights."""

    def build_model(self):
        model = super().build_model()
        first, second = model.model.layers
        first.mlp = Scaled(first.mlp)
        nn.init.zeros_(second.self_attn.o_proj.weight)
        second.mlp = copy.deepcopy(first.mlp.inner)
        return model


class AddsAGain(raynpu.LanguageModelTask):
    def build_model(self):
        model = super().build_model()
        model.model.norm.gain = nn.Parameter(torch.ones(1))
        model.model.norm.register_forward_hook(lambda norm, _, output: output * norm.gain)
        return model


class FromFolder(raynpu.LanguageModelTask):
    def build_model(self):
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(self.config.model.extra_config["folder"])


class Bigram(raynpu.LanguageModelTask):
    def build_model(self):
        return nn.Sequential(nn.Embedding(256, 8), nn.Linear(8, 256))


class ChangedSegmenter(raynpu.SegmentationTask):
    def build_model(self):
        model = super().build_model()
        classes = len(self.classes)
        model.segmentation_head.extend([nn.BatchNorm2d(classes), nn.Conv2d(classes, classes, 1)])
        return model


class OwnSegmenter(raynpu.SegmentationTask):
    def build_model(self):
        return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, len(self.classes), 1))


class Script(raynpu.Callback):
    """Runs `code` in one hook, at one step, on one rank or on all."""

    def __init__(self, code, step, hook="after_step", rank=None):
        def act(run):
            if run.step == step and rank in (None, run.rank):
                exec(code, {"run": run, "torch": torch, "os": os, "signal": signal})

        setattr(self, hook, act)


class Diary(raynpu.Callback):
    """Each rank writes its calls to a file, and counts the steps in its state."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.state = {"steps": 0, "least": float("inf")}

    def note(self, hook, run):
        with open(self.folder / f"{run.rank}.jsonl", "a") as file:
            print(json.dumps([hook, run.step, run.metrics, self.state]), file=file)

    def before_training(self, run):
        self.note("before_training", run)

    def after_step(self, run):
        self.state["steps"] += 1
        run.log({"diary/steps": self.state["steps"], "diary/rank": torch.tensor(run.rank + 0.5)})
        self.note("after_step", run)

    def after_evaluation(self, run):
        self.note("after_evaluation", run)

    def after_training(self, run):
        self.note("after_training", run)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Thaw(raynpu.Callback):
    """Written without a thought for resuming. The toy's `frozen` layer starts to train, and its norm stops."""

    def before_training(self, run):
        run.model.hidden.requires_grad_(False)

    def after_step(self, run):
        if run.step == 3:
            run.model.hidden.requires_grad_(True)
            run.model.frozen.requires_grad_(True)
        if run.step == 6:
            run.model.norm.requires_grad_(False)


class Anchored(torch.optim.Optimizer):
    """Elementwise, with state from its constructor, a list, a Python number and a counter in its groups."""

    def __init__(self, params, lr, pull=0.1):
        super().__init__(params, {"lr": lr, "pull": pull, "calls": 0})
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight] = {"past": [weight.detach().clone(), torch.zeros_like(weight)], "damping": 1.0}

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for weight in group["params"]:
                state = self.state[weight]
                anchor, momentum = state["past"]
                state["damping"] *= 0.9
                momentum.lerp_(weight.grad, 1 / group["calls"])
                weight -= group["lr"] * (10 * state["damping"] * momentum + group["pull"] * (weight - anchor))


class CountsOutsideItsState(torch.optim.SGD):
    calls = 0

    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["lr"] /= self.calls
        super().step()


class TrustRatio(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight -= group["lr"] * weight.grad * weight.norm() / weight.grad.norm()


class KeepsAnObject(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["history"] = set()


class OwnGenerator(ToyTask):
    def dataset(self, split):
        class Unseeded(list):
            def __getitem__(self, index):
                return super().__getitem__(index) | {"weight": torch.tensor(np.random.default_rng().random())}

        return Unseeded(super().dataset(split) or ()) or None


class RebindsData(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data = weight.data - 10 * group["lr"] * weight.grad


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([nn.Linear(4, 2), nn.Linear(4, 2)])

    def forward(self, points):
        return self.experts[int(points[0, 3] > 0)](points)


class Routing(Augmented):
    def build_model(self):
        return Experts()


class TiedAndRandom(raynpu.LanguageModelTask):
    """With a tie whose first name sorts last, a random buffer that is not saved, and a tensor as its data."""

    def build_model(self):
        model = nn.Sequential(OrderedDict(wte=nn.Embedding(256, 8), head=nn.Linear(8, 256, bias=False)))
        model.wte.weight = model.head.weight
        model.wte.register_buffer("shift", torch.randn(8), persistent=False)
        model.wte.register_forward_hook(lambda table, _, values: values + table.shift)
        return model

    def dataset(self, split):
        return torch.randint(256, (10, 9))


class Distilled(raynpu.LanguageModelTask):
    def build_model(self):
        model = super().build_model()
        teacher = copy.deepcopy(model).requires_grad_(False).eval()
        if self.config.model.extra_config.get("outside"):
            self.teacher = teacher
        else:
            model.teacher = teacher
        return model

    def loss(self, model, batch):
        assert not model.teacher.training
        return super().loss(model, batch)


class WrappedSegmenter(raynpu.SegmentationTask):
    def build_model(self):
        return nn.Sequential(super().build_model())


class ShallowSegmenter(raynpu.SegmentationTask):
    def build_model(self):
        return nn.Conv2d(self.config.data.band_count, len(self.classes), 5, padding=2, bias=False)
