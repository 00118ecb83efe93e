"""Callbacks that make a CPU as cramped as a device, and that measure an emulated NPU's memory."""

import os

import torch
import torch.distributed as dist
from torch import nn

import raynpu
from tests.toy import ToyTask


class Cramp(raynpu.Callback):
    """Runs out of memory where a forward pass would keep more tokens in layers than `training` or `evaluation`.

    A recomputed layer keeps a tenth. `from_step` and `rank` say when and where the limit for training holds.
    """

    def __init__(self, training=None, evaluation=None, from_step=1, rank=None):
        self.limits = {True: training, False: evaluation}
        self.from_step = from_step
        self.rank = rank

    def before_training(self, run):
        self.step = run.step + 1
        layers = getattr(getattr(run.model, "base_model", None), "layers", [run.model])
        self.kept = sum(0.1 if getattr(layer, "gradient_checkpointing", False) else 1 for layer in layers)
        embedding = next(module for module in run.model.modules() if isinstance(module, nn.Embedding))
        embedding.register_forward_pre_hook(self.take_memory)

    def after_step(self, run):
        self.step = run.step + 1

    def take_memory(self, embedding, inputs):
        limit = self.limits[embedding.training]
        applies = self.step >= self.from_step and self.rank in (None, int(os.environ["RANK"]))
        if limit and applies and inputs[0].numel() * self.kept > limit:
            torch.empty(2**60, dtype=torch.uint8)


def cramp(**arguments):
    return {"callbacks": [{"name": "tests.support.memory:Cramp", "arguments": arguments}]}


class Contrastive(ToyTask):
    """Each sample's loss depends on the others in its micro-batch."""

    def loss(self, model, batch):
        scores = model(batch["symbols"]).mean(1)
        return {"symbols": nn.functional.cross_entropy(scores @ scores.T, torch.arange(len(scores)), reduction="sum")}


class Referenced(ToyTask):
    """Each sample's loss is its distance from the reference. With `data.salt`, it is less the micro-batch's mean."""

    def reference_values(self, model, batch):
        return model(batch["symbols"]).mean((1, 2))

    def loss(self, model, batch):
        distances = self.reference_values(model, batch) - batch["reference"]
        return {"symbols": (distances - self.config.data.salt * distances.mean()).square().sum()}


class WithBatchNorm(ToyTask):
    def build_model(self):
        model = super().build_model()
        model.norm = nn.BatchNorm1d(9)
        return model


class MeasureTheNpu(raynpu.Callback):
    """Logs the allocator's peak so far over all ranks, what step 2 adds to its start, and that step's waits."""

    def after_step(self, run):
        from emulated_chip.recording import take_recording

        from benchmarks.counting.tally import Tally

        recording = take_recording(goes_on=run.step == 1)
        peak = torch.npu.max_memory_allocated() / 2**20
        if run.step == 1:
            self.first_peak = peak
            self.at_rest = torch.npu.memory_allocated() / 2**20
            torch.npu.reset_peak_memory_stats()
        if run.step == 2:
            highest = torch.tensor(max(peak, self.first_peak)).npu()
            if dist.get_world_size() > 1:
                dist.all_reduce(highest, dist.ReduceOp.MAX)
            counts = Tally(recording).counts()
            run.log({"peak_mb": highest.item(), "step_mb": peak - self.at_rest, "waits": counts["waits"]})


MEASURING = {"callbacks": ["tests.support.memory:MeasureTheNpu"]}
