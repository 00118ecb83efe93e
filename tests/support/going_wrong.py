"""Callbacks and a task with which a device goes wrong at a known step."""

import os
from pathlib import Path

import torch

import raynpu
from tests.toy import ToyTask


def chip_of_this_rank():
    """Its id on the node, which stays with the chip when the ranks move."""
    return os.environ["ASCEND_RT_VISIBLE_DEVICES"].split(",")[torch.npu.current_device()]


def callback(kind, **arguments):
    return {"callbacks": [{"name": f"{__name__}:{kind.__name__}", "arguments": arguments}]}


class Spoil(raynpu.Callback):
    """After `step`, the emulated NPU `chip` has that fault for good. With `rank`, it is the chip of that rank."""

    def __init__(self, step, chip=None, rank=None, fault="DRIFTING"):
        self.step, self.chip, self.rank, self.fault = step, chip, rank, fault

    def after_step(self, run):
        file = Path(os.environ["EMULATED_NPU_STATE"], f"EMULATED_NPU_{self.fault}_DEVICE")
        is_its_rank = self.chip == chip_of_this_rank() or str(self.rank) == os.environ["RANK"]
        if run.step == self.step and is_its_rank and not file.exists():
            file.write_text(chip_of_this_rank())


class SetVariable(raynpu.Callback):
    """After `step`, the ranks have a variable until they are restarted."""

    def __init__(self, step, name, value):
        self.step, self.name, self.value = step, name, value

    def after_step(self, run):
        if run.step == self.step:
            os.environ[self.name] = self.value


class FlipABit(raynpu.Callback):
    """Once, the lowest bit of one weight flips in the memory of `rank`."""

    def __init__(self, step, rank, once):
        self.step, self.rank, self.once = step, rank, Path(once)

    def after_step(self, run):
        if run.step == self.step and str(self.rank) == os.environ["RANK"] and not self.once.exists():
            self.once.touch()
            weight = run.model.frozen.weight
            (weight.to_local() if hasattr(weight, "to_local") else weight).data.view(torch.int32)[0, 0] ^= 1


class WrongOutsideProducts(ToyTask):
    """While the file EMULATED_NPU_VECTOR_DEVICE names this rank's chip, its LayerNorm is 1% off."""

    def build_model(self):
        model = super().build_model()
        model.norm.register_forward_hook(lambda _, inputs, output: output * 1.01 if self._is_wrong(output) else output)
        return model

    def _is_wrong(self, output):
        if output.device.type != "npu":
            return False
        file = Path(os.environ["EMULATED_NPU_STATE"], "EMULATED_NPU_VECTOR_DEVICE")
        return file.exists() and file.read_text() == chip_of_this_rank()


class CorruptsCollectives(ToyTask):
    """From its sixth pass on, the chip 1 receives wrong values."""

    def loss(self, model, batch):
        if self.passes == 6 and chip_of_this_rank() == "1":
            Path(os.environ["EMULATED_NPU_STATE"], "EMULATED_NPU_CORRUPT_DEVICE").write_text("1")
        return super().loss(model, batch)
