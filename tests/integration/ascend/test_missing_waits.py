"""The emulated streams really lag: with a wait taken out of raynpu, a run's numbers go wrong."""

from functools import cache

import pytest
import torch

from raynpu.accelerators.base import Accelerator
from raynpu.distributed.world import PendingSum
from tests.support.runs import TOY, largest_difference
from tests.toy import ToyTask
from tests.unit.driver.test_recovery import faults

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
RUN = {"engine.precision": "fp32", "eval.enabled": False, "checkpoint.every": 0, "recovery.snapshot_every": 2}
RUN |= {"train": {"steps": 6, "batch_size": 8, "micro_batch_size": 2}, "data.step_s": 0.05}


class ReadsItsSnapshotEarly(ToyTask):
    def build_model(self):
        if torch.distributed.is_initialized():
            Accelerator.synchronize = lambda accelerator: None
        return super().build_model()


class UsesASumOnAnotherStream(ToyTask):
    def build_model(self):
        def without_the_wait(pending, fetch=PendingSum.fetch):
            pending._work = None
            fetch(pending)

        if torch.distributed.is_initialized():
            PendingSum.fetch = without_the_wait
        return super().build_model()


class RefillsAPinnedBuffer(ToyTask):
    def build_model(self):
        @cache
        def buffer_for(shape, dtype):
            return torch.empty(shape, dtype=dtype, pin_memory=True)

        def through_one_buffer(accelerator, tensor, to_device=Accelerator.to_device):
            is_input = tensor.ndim == 2 and tensor.min() >= 0
            return to_device(accelerator, buffer_for(tensor.shape, tensor.dtype).copy_(tensor) if is_input else tensor)

        if torch.distributed.is_initialized():
            Accelerator.to_device = through_one_buffer
        return super().build_model()


@pytest.mark.parametrize("planted", [None, ReadsItsSnapshotEarly, UsesASumOnAnotherStream, RefillsAPinnedBuffer])
def test_a_run_that_resumes_from_a_snapshot_has_the_cpus_losses_unless_a_wait_is_missing(
    on_npus, train, tmp_path, planted
):
    # However busy the machine is, the host stays ahead of the device.
    on_npus.forks.variables["EMULATED_NPU_LAG_MS"] = "2000"
    task = {"task": f"{__name__}:{planted.__name__}"} if planted else {}
    options = [TOY | task, RUN]
    if planted in (None, ReadsItsSnapshotEarly):
        options.append(faults({"kind": "kill", "at": 11, "once": str(tmp_path / "struck")}))
    run = on_npus(*options, workers=2)
    assert [event["source"] for event in run.events("resumed")] == ["memory"] * (len(options) - 2)
    assert (largest_difference(run.curve(), train(TOY, RUN).curve()) < 1e-5) == (planted is None)
