"""Trains and evaluates one stage of a pipeline. FSDP shards the stage over its own ranks."""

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
        self._left_to_base = self._left_to_base.intersection(self._masters)

    def weights(self) -> list[TensorShard]:
        """Rank 0 lacks the buffers of other stages. A stage's ranks all have the same, and share the saving."""
        world = self.world
        copy = world.rank_in_stage, world.stage_size
        return [
            replace(shard, spread="spare" if copy[0] else "sharded", copy=copy) if shard.spread == "own" else shard
            for shard in super().weights()
        ]

    def whole_weight(self, name: str) -> Tensor:
        return self._assembled(name)

    def broadcast_buffers(self) -> None:
        """A model that a pipeline takes has no running statistics."""

    def _shard(self, prefix: str, name: str, data: Tensor) -> TensorShard:
        shard = super()._shard(prefix, name, data)
        return replace(shard, spread="mirror") if name in self._stage.tied and self.world.stage else shard


class PipelineEngine(PipelineEvalEngine, FsdpEngine):
    def __init__(self, parallel: ParallelModel, options: EngineOptions) -> None:
        super().__init__(parallel, options)
        size = self.world.stage_size
        last = self.world.size - self.world.stage_size
        self._ends = self.world.group([[rank, last + rank] for rank in range(size)], True) if self._stage.tied else None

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
                dist.all_reduce(gradient, group=self._ends)
