"""A small mixture of 16 experts on Shakespeare: with raynpu's balancing, with none, and with the whole batch's."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

import raynpu
from benchmarks.contest import shakespeare, verdict
from tests.support.fork_server import ForkServer
from tests.support.runs import Trainer

# Switch Transformer's coefficient, halved since two choices double the loss.
EXPERTS = 16
CHOICES = 2
LAYERS = 3
COEFFICIENT = 0.005
STEPS = 800
FIELDS = {"hidden_size": 64, "num_hidden_layers": LAYERS, "num_attention_heads": 4, "moe_intermediate_size": 32}
FIELDS |= {"num_experts": EXPERTS, "num_experts_per_tok": CHOICES, "norm_topk_prob": True, "router_aux_loss_coef": 0.0}
WORK = {
    "model": {"family": "qwen3_moe", "config": FIELDS},
    "data": {"seq_len": 64, "split": [90, 10, 0]},
    "train": {"steps": STEPS, "batch_size": 16},
    "optimizer.lr": 3e-3,
    "eval.every": 0,
    "checkpoint.every": 0,
    "log.every": 100,
}


class ExactBalancing(raynpu.LanguageModelTask):
    """Each layer's usual loss, with this step's own shares. Exact only where one micro-batch is the whole batch."""

    def count_targets(self, batch):
        return dict.fromkeys(("tokens", "exact"), batch["targets"].numel())

    def loss(self, model, batch):
        routed = []
        with ExitStack() as stack:
            for layer in model.model.layers:
                stack.enter_context(layer.mlp.gate.register_forward_hook(lambda *call: routed.append(call[2])))
            terms = super().loss(model, batch)
        by_layer = [
            EXPERTS * (choices.flatten().bincount(minlength=EXPERTS) / len(logits) * logits.softmax(-1)).sum()
            for logits, _, choices in routed
        ]
        return terms | {"exact": COEFFICIENT * torch.stack(by_layer).mean()}


RUNS = {
    "raynpu": {"model.config.router_aux_loss_coef": COEFFICIENT},
    "none": {},
    "exact": {"task": "benchmarks.balancing:ExactBalancing"},
}


def balancing(rounds):
    """One seeded run of each."""
    forks = ForkServer()
    busiest = {}
    losses = {}
    try:
        with tempfile.TemporaryDirectory() as storage:
            for name, settings in RUNS.items():
                run = Trainer(forks, Path(storage))(WORK, {"data.train": shakespeare()}, settings, name=name)
                busiest[name] = max(run.curve(f"train/experts/load/{layer}")[STEPS] for layer in range(LAYERS))
                losses[name] = run.result["metrics"]["val/loss"]
    finally:
        forks.end()
    print("\nBalancing: the busiest expert's load over the mean in the last step, and the validation loss")
    for name in RUNS:
        print(f"  {name:28}{busiest[name]:8.2f}{losses[name]:10.4f}")
    yield verdict("the busiest load with balancing", busiest["raynpu"], 2)
    yield verdict("the same without", busiest["none"], 2, higher_is_better=True)
    yield verdict("the loss's distance from exact balancing's", abs(losses["raynpu"] / losses["exact"] - 1), 0.01)
