"""Tasks of a user's own for `raynpu verify`, with layers that are wrong on the device only."""

import torch
from pydantic import BaseModel
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import raynpu

WIDTH = 16


def spoiled(values, direction, error=0.05):
    """Makes the values or their gradient wrong, and leaves the other right."""
    wrong = values * (1 + error)
    return {
        "forward": values + (wrong - values).detach(),
        "backward": wrong + (values - wrong).detach(),
        "cut": values.detach(),
    }[direction]


class Gate(nn.Module):
    """Has code of its own around its children, a top-k with ties, dropout and other draws."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(WIDTH, WIDTH, bias=False)
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.norm = nn.BatchNorm1d(WIDTH)
        self.act = nn.ReLU(inplace=True)
        self.dropout = nn.Dropout(0.3)
        self.fault = None
        self.error = 0.05

    def forward(self, values):
        hidden = self.dropout(self.act(self.norm(self.inner(values))))
        hidden = functional.dropout(hidden, 0.2) + torch.randn_like(hidden)
        tied = hidden.detach() * 0
        hidden = hidden + hidden.gather(1, tied.topk(2, dim=1).indices).sum(1, keepdim=True)
        gain = spoiled(self.gain, "backward") if self.fault == "weight" else self.gain
        if self.fault in ("forward", "backward", "cut"):
            hidden = spoiled(hidden, self.fault, self.error)
        self.last_size = hidden.square().mean()
        return hidden * gain


class Stack(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.layers = nn.ModuleList(Gate() for _ in range(3))
        self.head = nn.Linear(WIDTH, 1)
        self.recomputes = recomputes

    def forward(self, values):
        for layer in self.layers:
            values = values + (checkpoint(layer, values, use_reentrant=False) if self.recomputes else layer(values))
        return self.head(values)


class GatedTask(raynpu.Task):
    class ModelConfig(BaseModel):
        # forward, backward, weight or cut for the middle layer, or loss.
        fault: str | None = None
        error: float = 0.05
        recomputes: bool = False
        # Whether the loss reads what the blocks leave behind.
        penalizes: bool = False

    def build_model(self):
        model = Stack(self.config.model.recomputes)
        model.register_forward_pre_hook(self._switch_fault)
        self.held = []
        for layer in model.layers:
            layer.inner.register_forward_pre_hook(lambda *_: self.held.append(self._blocks_with_weights(model)))
        return model

    def _switch_fault(self, model, arguments):
        model.layers[1].fault = self.config.model.fault if self._is_wrong(arguments[0]) else None
        model.layers[1].error = self.config.model.error

    def _is_wrong(self, values):
        return not values.is_cpu

    def _blocks_with_weights(self, model):
        return sum(not layer.gain.is_meta for layer in model.layers)

    def blocks(self, model):
        return list(model.layers)

    def dataset(self, split):
        return [(values, values.sum()[None]) for values in torch.randn(64, WIDTH)] if split == "train" else None

    def count_targets(self, batch):
        return {"points": len(batch[1])}

    def loss(self, model, batch):
        loss = (model(batch[0]) - batch[1]).square().sum()
        if self.config.model.penalizes:
            loss = loss + sum(layer.last_size for layer in model.layers)
        is_wrong = self.config.model.fault == "loss" and self._is_wrong(loss)
        return {"points": spoiled(loss, "forward") if is_wrong else loss}


class FirstIsWrong(GatedTask):
    """Stands in for a wrong device where both sides are CPUs: the device's model is the first to compute."""

    # The instances that have computed. A test clears it.
    sides = []  # noqa: RUF012

    def _is_wrong(self, values):
        if self not in self.sides:
            self.sides.append(self)
        return self is self.sides[0]
