"""A task of one's own: `raynpu train task=examples.digits:Digits train.steps=300`. Needs scikit-learn."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import raynpu


class Digits(raynpu.Task):
    best_metric = "accuracy"
    higher_is_better = True

    def build_model(self):
        width = self.config.model.get("width", 64)
        return nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, 10))

    def dataset(self, split):
        images, labels = load_digits(return_X_y=True)
        samples = list(zip(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels), strict=True))
        return {"train": samples[:1500], "val": samples[1500:]}.get(split)

    def count_targets(self, batch):
        return {"digits": len(batch[1])}

    def loss(self, model, batch):
        images, labels = batch
        return {"digits": nn.functional.cross_entropy(model(images), labels, reduction="sum")}

    def evaluate(self, model, batch):
        images, labels = batch
        return super().evaluate(model, batch) | {"right": (model(images).argmax(1) == labels).sum()}

    def summarize(self, sums):
        return super().summarize(sums) | {"accuracy": float(sums["right"] / sums["count/digits"])}
