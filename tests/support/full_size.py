"""`python -m tests.support.full_size RECIPE RANK`: that rank's first step at full size, on tensors that have no values.

The process group is torch's fake one, whose collectives return at once. Prints the parameters that the rank holds.
"""

import sys
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from raynpu.accelerators.cpu import Cpu
from raynpu.api import training_config
from raynpu.data.batch_layout import BatchLayout
from raynpu.data.loader import MicroBatch
from raynpu.data.text.packing import Packed
from raynpu.distributed.rank_info import RankInfo
from raynpu.distributed.world import World
from raynpu.engines.base import EngineOptions
from raynpu.engines.choice import create_engine
from raynpu.kernels import chunked_loss, plain
from raynpu.kernels.interface import Kernels
from raynpu.models.causal_lm.expert_exchange import ExpertExchange
from raynpu.parallel.apply import parallelize
from raynpu.tasks import create_task
from raynpu.training.step import StepFlags, Stepper


def grouped_linear(rows, weights, counts):
    """Has the right shape and reaches every weight. A fake tensor has no counts to read."""
    return rows @ weights.sum(0).T


def even_loads(rows):
    """The lengths of the experts' all-to-all, where each rank has so many rows to send."""

    def gather_loads(exchange, counts):
        ranks = exchange.group.size()
        return np.full((ranks, ranks, len(counts) // ranks), rows // len(counts))

    return mock.patch.object(ExpertExchange, "_gather_loads", gather_loads)


def values_on_the_host():
    """Whatever else the host reads from the device is ones."""

    def tolist(tensor):
        return np.full(tensor.shape, 1).tolist()

    return mock.patch.multiple(FakeTensor, tolist=tolist, item=lambda _: 1.0, __int__=lambda _: 1, create=True)


def main(recipe, rank):
    config = training_config([recipe, "cluster.device=cpu"])
    task = create_task(config)
    engine = config.engine
    workers = config.cluster.workers
    length = config.data.seq_len
    info = RankInfo(rank, workers, rank % 8, 8, "node", rank // 8, "127.0.0.1", "cpu", 1)
    accelerator = Cpu(0, config.npu)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Cpu, "backend", "fake"))
        new_group = dist.new_group
        stack.enter_context(mock.patch.object(dist, "new_group", lambda **options: new_group()))
        stack.enter_context(mock.patch.object(World, "gather", lambda world, value: [value] * workers))
        world = World(info, accelerator, FakeStore(), 60, engine)
        model, _ = task.model_spec.start()
        trainable = dict.fromkeys(dict(model.named_parameters()), 0)
        roles = task.model_spec.roles(model)
        kernels = Kernels(grouped_linear=grouped_linear, varlen_attention=plain.varlen_attention)
        stack.enter_context(mock.patch("raynpu.parallel.apply.select_kernels", lambda *_: kernels))
        stack.enter_context(mock.patch("raynpu.parallel.apply.intersect_across_ranks", lambda *_: kernels))
        stack.enter_context(mock.patch.object(chunked_loss, "_CPU_LOGITS", chunked_loss._DEVICE_LOGITS))
        layout = BatchLayout(config.train.batch_size, world.dp_size, config.train.micro_batch_size)
        row = np.arange(length + 1) % 256
        batch = task.collate([Packed(row[:-1], row[1:], np.array([0, length // 3]))] * layout.micro_batch_size)
        # More would only repeat the same shapes.
        micro_batches = [MicroBatch(batch, 0, layout.micro_batch_size) for _ in range(min(world.stages, 2))]
        choices = getattr(task.model_config, "num_experts_per_tok", 0) * batch["inputs"].numel()
        stack.enter_context(even_loads(choices // engine.tensor_parallel))
        stack.enter_context(values_on_the_host())
        stack.enter_context(mock.patch("raynpu.training.step.check_signatures"))
        counts = task.count_targets(batch)
        stack.enter_context(mock.patch.object(task, "count_targets", lambda batch: counts))
        parallel = parallelize_without_values(model, task, world, stack)
        options = EngineOptions(config, world, engine.precision, layout, roles, trainable, {})
        trained = create_engine(parallel, options)
        updated = []
        step = trained.optimizer._step
        trained.optimizer._step = lambda: (updated.extend(m.grad.numel() for m in trained._masters.values()), step())
        channel = SimpleNamespace(mark=lambda *_, **__: None)
        stepper = Stepper(task, parallel, trained, channel, iter([micro_batches]), is_spike=lambda loss: False)
        stepper.begin(1, 1.0)
        stepper.run(StepFlags, False, False)
    print(sum(updated))


def parallelize_without_values(model, task, world, stack):
    """The meshes are built first, from real tensors."""
    from raynpu.parallel import apply

    meshes = apply.build_meshes(world, task.config.engine)
    stack.enter_context(mock.patch.object(apply, "build_meshes", lambda *_: meshes))
    shard = apply.shard

    def shard_and_fake(*arguments):
        units = shard(*arguments)
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        return units

    stack.enter_context(mock.patch.object(apply, "shard", shard_and_fake))
    return parallelize(model, task.model_spec, world, task.config.engine.precision, True, print, stack)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
