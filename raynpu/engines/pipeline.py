"""Trains and evaluates one stage of a pipeline, in the order of `parallel.schedule`. FSDP shards each stage.

torch.distributed.pipelining is not used, for two reasons. It fixes every shape at the first micro-batch, for later
steps too, while raynpu's micro-batches may differ in size. And under FSDP it keeps a stage's weights and gradients
unsharded until the step ends, while here FSDP reduce-scatters the gradients after each backward pass.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch.distributed as dist
from torch import Tensor

from raynpu.data.loader import MicroBatch
from raynpu.distributed.stage_links import BACKWARD
from raynpu.distributed.tensor_shard import TensorShard
from raynpu.engines.base import EngineOptions, LossOf, backward
from raynpu.engines.fsdp import FsdpEngine, FsdpEvalEngine
from raynpu.models.division import ChunkPass
from raynpu.parallel.apply import ParallelModel
from raynpu.parallel.schedule import schedule


class PipelineEvalEngine(FsdpEvalEngine):
    def __init__(self, parallel: ParallelModel, options: EngineOptions) -> None:
        assert parallel.stage is not None
        self._stage = parallel.stage
        super().__init__(parallel, options)
        self._base_weight_names = self._base_weight_names.intersection(self._masters)

    def weights(self) -> list[TensorShard]:
        """Returns the stage's shards, with its buffers marked as sharded, since rank 0 lacks those of other stages.

        All ranks of a stage have the same buffers, and share the work of saving them.
        """
        world = self.world
        copy = world.rank_in_stage, world.stage_size
        return [
            replace(shard, spread="spare" if copy[0] else "sharded", copy=copy) if shard.spread == "own" else shard
            for shard in super().weights()
        ]

    def whole_weight(self, name: str) -> Tensor:
        return self._assemble_weight(name)

    def broadcast_buffers(self) -> None:
        """Does nothing, since no model that a pipeline accepts has running statistics."""

    def _shard(self, prefix: str, name: str, data: Tensor) -> TensorShard:
        shard = super()._shard(prefix, name, data)
        return replace(shard, spread="mirror") if name in self._stage.tied and self.world.stage else shard


class PipelineEngine(PipelineEvalEngine, FsdpEngine):
    def __init__(self, parallel: ParallelModel, options: EngineOptions) -> None:
        super().__init__(parallel, options)
        size = self.world.stage_size
        last = self.world.size - self.world.stage_size
        self._tied_group = (
            self.world.group([[rank, last + rank] for rank in range(size)], True) if self._stage.tied else None
        )

    def forward_backward(self, micro_batches: list[MicroBatch], loss_of: LossOf, loss_scale: float) -> None:
        world = self.world
        chunks = self.options.config.engine.pipeline_chunks
        in_flight: dict[tuple[int, int], ChunkPass] = {}
        for is_forward, chunk, index in schedule(world.stage, world.stages, chunks, len(micro_batches)):
            if is_forward:
                loss = partial(loss_of, micro_batch=micro_batches[index])
                in_flight[chunk, index] = self._wrapper(partial(self._stage.forward, chunk, loss))
            else:
                self._wrapper.set_requires_all_reduce(index == len(micro_batches) - 1)
                self._backward(in_flight.pop((chunk, index)), loss_scale)
        self._stage.links.finish_sends()

    def _backward(self, done: ChunkPass, loss_scale: float) -> None:
        """Runs a chunk's backward pass, from the loss or the next stage's gradient, and sends its input's gradient."""
        links = self._stage.links
        if done.is_loss:
            backward(done.output, loss_scale / self._ranks_sharing_loss)
        else:
            gradient = links.receive(done.output.shape, done.output.dtype, BACKWARD)
            links.release(done.output)
            # The model's first chunk may be frozen.
            if done.output.requires_grad:
                done.output.backward(gradient)
        if done.received is not None:
            assert done.received.grad is not None
            links.send(done.received.grad, BACKWARD)

    def _take_gradients(self) -> None:
        super()._take_gradients()
        # The first stage has the embedding's part of a tied weight's gradient, and the last the output layer's.
        for name in self._stage.tied:
            if name in self._masters and (gradient := self._masters[name].grad) is not None and gradient.numel():
                dist.all_reduce(gradient, group=self._tied_group)
