"""Trains and evaluates a model that `parallel.apply` has sharded with torch's FSDP2."""

from __future__ import annotations

import math
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from raynpu.data.loader import MicroBatch
from raynpu.distributed.tensor_shard import TensorShard
from raynpu.engines.base import Engine, EvalEngine, LossOf, backward
from raynpu.errors import RunFailed
from raynpu.parallel.apply import Forward
from raynpu.parallel.mesh import REPLICATE, SHARD, TENSOR


class FsdpEvalEngine(EvalEngine):
    def infer(self, function: Forward) -> Any:
        result = super().infer(lambda model: self._in_lockstep(function, model))
        # FSDP keeps some weights gathered for a backward pass that will not come.
        for unit in self._fsdp_units:
            unit.reshard()
        return result

    def whole_weight(self, name: str) -> Tensor:
        return self._sharded[name].detach().full_tensor().clone()

    def _place_masters(self) -> dict[str, nn.Parameter]:
        self._sharded: dict[str, Any] = dict(self.model.named_parameters())
        # Plain views of the shards, which any optimizer takes and which spare it DTensor's dispatch.
        return {
            name: nn.Parameter(parameter.detach().to_local(), parameter.requires_grad)
            for name, parameter in self._sharded.items()
        }

    def _shard(self, prefix: str, name: str, data: Tensor) -> TensorShard:
        """Tensor parallelism cuts a tensor into equal parts, and FSDP cuts each part by rows."""
        shape, parameter = self._shapes[name], self._sharded[name]
        if data.shape != self._masters[name].shape:
            raise RunFailed(f"{prefix}/{name} is not elementwise, so FSDP cannot shard it. Set engine.name=ddp.")
        mesh = parameter.device_mesh
        place = dict(zip(mesh.mesh_dim_names, mesh.get_coordinate(), strict=True))
        axis = parameter.placements[-1].dim if TENSOR in place and parameter.placements[-1].is_shard() else None
        parts, part = (1, 0) if axis is None else (self.world.tensor_parallel, self.world.tensor_rank)
        size, rows = math.prod(shape) // parts, shape[0] // (parts if axis == 0 else 1)
        first_row = min(place[SHARD] * -(-rows // mesh.size(mesh.mesh_dim_names.index(SHARD))), rows)
        # Within a divided block, each rank of the group has its own copy of what is not divided.
        is_in_block = TENSOR in place or mesh.size() < self.world.size
        copy, copies = place.get(REPLICATE, 0), mesh.size(0) if REPLICATE in place else 1
        if is_in_block and axis is None:
            degree = self.world.tensor_parallel
            copy, copies = copy * degree + self.world.tensor_rank, copies * degree
        start, column_blocks = part * size + first_row * (size // rows), parts if axis == 1 else 1
        return TensorShard(
            f"{prefix}/{name}", shape, data, start, "spare" if copy else "sharded", column_blocks, (copy, copies)
        )


class FsdpEngine(FsdpEvalEngine, Engine):
    def forward_backward(self, micro_batches: list[MicroBatch], loss_of: LossOf, loss_scale: float) -> None:
        for micro_batch in micro_batches:
            # Replicas exchange their sums once a step, since that crosses the nodes.
            self._wrapper.set_requires_all_reduce(micro_batch is micro_batches[-1])
            backward(self._wrapper(partial(loss_of, micro_batch=micro_batch)), loss_scale)

    def step(self, loss_scale: float) -> float:
        counted = []
        for name, master in self._masters.items():
            parameter = self._sharded[name]
            if parameter.grad is not None:
                master.grad, parameter.grad = parameter.grad.to_local(), None
                if name in self._counted_here:
                    counted.append(master.grad)
        squares = torch.nn.utils.get_total_norm(counted, foreach=True).to(self.world.accelerator.device).square()
        dist.all_reduce(squares)
        return self.optimizer.clipped_step(squares.sqrt(), loss_scale, self.options.config.train.grad_clip)

    def set_trainable(self, trainable_since: dict[str, int]) -> None:
        for name, master in self._masters.items():
            master.requires_grad_(name in trainable_since)
        super().set_trainable(trainable_since)

    @cached_property
    def _counted_here(self) -> set[str]:
        """Where several ranks hold the same shard, one of them counts it in the norm."""
        shards = [*self.weights(), *self.base_weights()]
        return {shard.name.removeprefix("model/") for shard in shards if shard.spread == "sharded"}
