"""The work of `raynpu verify` in a rank."""

from functools import partial
from typing import Any

from raynpu import plugins
from raynpu.accelerators.base import Accelerator
from raynpu.accelerators.cpu import Cpu
from raynpu.config.layers import Draft
from raynpu.config.validation import validate
from raynpu.tasks import section_types
from raynpu.training.worker import Worker
from raynpu.verification.step import Request, verify_step


def run(worker: Worker) -> dict[str, Any]:
    """The entry point in each rank. Rank 0 does all the work, and a second rank only lends it its device."""
    if worker.info.rank:
        return {}
    request = Request.model_validate(worker.job.arguments)
    plugins.unpack(worker.job.packed_classes)
    config = validate(Draft(worker.job.config), *section_types(worker.config.task))
    reference: Accelerator = worker.accelerator
    if request.against == "cpu":
        reference = Cpu(0, config.npu)
    elif request.against == "device":
        reference = type(reference)(worker.info.local_rank + 1, config.npu)
        worker.accelerator.bind_thread()
    return verify_step(config, request, worker.accelerator, reference, partial(worker.channel.mark, slow=True))
