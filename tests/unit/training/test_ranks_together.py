"""What the ranks do once, or alike, instead of each for itself."""

import json
import os
from dataclasses import replace

import pytest
import torch

import raynpu
from raynpu import InputError
from raynpu.accelerators.cpu import Cpu
from raynpu.checkpoint import shards
from raynpu.parallel import apply
from tests.support.runs import TINY_LM, TOY, largest_difference
from tests.toy import ToyTask


def is_rank(rank):
    """False in the driver, which builds the task too."""
    return torch.distributed.is_initialized() and torch.distributed.get_rank() == rank


class CountsWhatItReads(ToyTask):
    elements = 0

    def build_model(self):
        usual = shards._Reader.read

        def read(reader, name, first, count):
            CountsWhatItReads.elements += count
            return usual(reader, name, first, count)

        if torch.distributed.is_initialized():
            shards._Reader.read = read
        return super().build_model()


class LogsWhatWasRead(raynpu.Callback):
    def before_training(self, run):
        by_rank = [None] * int(os.environ["WORLD_SIZE"])
        torch.distributed.all_gather_object(by_rank, run.task.elements)
        run.log({"read/all": sum(by_rank), "read/most": max(by_rank)})


def test_ddp_ranks_share_out_the_reading_of_a_checkpoint(train):
    options = [TOY, {"task": f"{__name__}:CountsWhatItReads", "callbacks": [{"name": f"{__name__}:LogsWhatWasRead"}]}]
    options += [{"train.ema_decay": 0.9, "schedule.decay_steps": 4}]
    whole = train(*options, "train.steps=4", name="whole", workers=3)
    train(*options, "train.steps=2", workers=3)
    run = train(*options, "train.steps=4", workers=3)
    state = sum(tensor.numel() for tensor in run.tensors().values())
    assert run.curve("read/all")[2] == state and run.curve("read/most")[2] < 0.6 * state
    assert largest_difference(run.tensors(), whole.tensors()) == 0


class WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, loss, parameter):
        return loss.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, None


class ChecksItsGradients(ToyTask):
    """Of a step's three micro-batches, only the first gives the spare layer a gradient."""

    micro_batches = 0

    def loss(self, model, batch):
        (total,) = super().loss(model, batch).values()
        if not model.training or not torch.distributed.is_initialized():
            return {"symbols": total}
        self.micro_batches += 1
        if self.micro_batches % 3 == 1:
            total = total + model.spare.weight.square().sum() + model.spare.bias.square().sum()
        elif self.micro_batches % 3 == 0:
            total = WithoutGradient.apply(total, model.spare.weight)
            gradients = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
            assert len({gradient.untyped_storage().data_ptr() for gradient in gradients}) == 1, "held beside the bucket"
        return {"symbols": total}


def test_ddp_adds_up_the_micro_batches_gradients_in_its_buckets(train):
    options = [TOY, {"task": f"{__name__}:ChecksItsGradients", "model.unused": True}]
    run = train(*options, {"train": {"steps": 3, "batch_size": 9, "micro_batch_size": 1}}, workers=3)
    assert run.tensors()["optimizer/exp_avg/spare.weight"].abs().min() > 0
    assert run.tensors()["optimizer/exp_avg/spare.bias"].abs().min() > 0


class LacksAKernelOnOneRank(raynpu.LanguageModelTask):
    def build_model(self):
        if is_rank(1):
            usual = apply.select_kernels
            apply.select_kernels = lambda *arguments: replace(usual(*arguments), causal_attention=None)
        return super().build_model()


def test_a_kernel_that_one_rank_lacks_is_used_by_none(train):
    run = train(TINY_LM, {"task": f"{__name__}:LacksAKernelOnOneRank", "eval.enabled": False}, workers=2)
    first, second = (event["fused_ops"] for event in run.events("worker_started"))
    assert first == second and "causal_attention" not in first
    assert "No rank uses the fused causal_attention, since 1 of the 2 cannot." in json.dumps(run.events("warning"))


class HasANewerChipOnOneRank(ToyTask):
    def build_model(self):
        if is_rank(1):
            Cpu.default_precision = lambda _: "bf16"
        return super().build_model()


def test_ranks_that_would_train_in_different_precisions_are_refused(train):
    with pytest.raises(InputError, match="fp32 on 1 and bf16 on 1"):
        train(TOY, {"task": f"{__name__}:HasANewerChipOnOneRank"}, workers=2)
    assert train(TOY, {"task": f"{__name__}:HasANewerChipOnOneRank"}, "engine.precision=fp32", workers=2).curve()
