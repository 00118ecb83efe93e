"""The work of `raynpu verify` in a rank."""

import os
from functools import partial
from typing import Any

import torch.distributed as dist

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
    _form_a_group_of_one(worker)
    reference: Accelerator = worker.accelerator
    if request.against == "cpu":
        reference = Cpu(0, config.npu)
    elif request.against == "device":
        reference = type(reference)(worker.info.local_rank + 1, config.npu)
        worker.accelerator.bind_thread()
    return verify_step(config, request, worker.accelerator, reference, partial(worker.channel.mark, slow=True))


def _form_a_group_of_one(worker: Worker) -> None:
    """Gives the user's code what it has in a run on one worker: a rank, and collectives on either side's tensors."""
    accelerator = worker.accelerator
    backend = "gloo" if accelerator.kind == "cpu" else f"cpu:gloo,{accelerator.kind}:{accelerator.backend}"
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK=str(worker.info.local_rank))
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    worker.cleanup.callback(dist.destroy_process_group)
