"""Trains and evaluates a model that `parallel.apply` has sharded with torch's FSDP2."""

from __future__ import annotations

import math
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from raynpu.data.loader import MicroBatch
from raynpu.distributed.tensor_shard import TensorShard
from raynpu.engines.base import Engine, EngineOptions, EvalEngine, LossOf, backward
from raynpu.errors import RunFailed
from raynpu.parallel.apply import Forward, ParallelModel
from raynpu.parallel.mesh import REPLICATE, SHARD, TENSOR

T = TypeVar("T")


class FsdpEvalEngine(EvalEngine):
    def __init__(self, parallel: ParallelModel, options: EngineOptions) -> None:
        self._divided_experts = parallel.divided_experts
        self._ranks_sharing_loss = parallel.ranks_sharing_loss
        super().__init__(parallel, options)

    def infer(self, function: Forward[T]) -> T:
        result = super().infer(lambda model: self._in_lockstep(function, model))
        # FSDP keeps some weights gathered for a backward pass that will not come.
        for unit in self._fsdp_units:
            unit.reshard()
        return result

    def whole_weight(self, name: str) -> Tensor:
        if name not in self._divided_experts:
            return self._sharded[name].detach().full_tensor().clone()
        return self._assemble_weight(name)

    def _assemble_weight(self, name: str) -> Tensor:
        """Rebuilds a full parameter: each rank writes its shard into zeros, and an all-reduce sums them."""
        whole = torch.zeros(self._shapes[name], device=self.world.accelerator.device)
        shard = self._shard("model", name, self._masters[name].detach()) if name in self._masters else None
        if shard and shard.spread == "sharded":
            blocks = whole.view(len(whole), shard.column_blocks, -1).transpose(0, 1).contiguous()
            blocks.view(-1)[shard.start : shard.start + shard.data.numel()] = shard.data.flatten()
            whole = blocks.transpose(0, 1).reshape(whole.shape).contiguous()
        dist.all_reduce(whole)
        return whole

    def _place_masters(self) -> dict[str, nn.Parameter]:
        self._sharded: dict[str, Any] = dict(self.model.named_parameters())
        # Plain views of the shards, which any optimizer takes and which spare it DTensor's dispatch.
        return {
            name: nn.Parameter(parameter.detach().to_local(), parameter.requires_grad)
            for name, parameter in self._sharded.items()
        }

    def _shard(self, prefix: str, name: str, data: Tensor) -> TensorShard:
        """Locates `data` in the full tensor.

        Tensor or expert parallelism cuts a tensor into equal parts, and FSDP cuts each part by rows.
        """
        world = self.world
        shape = self._shapes[name]
        parameter = self._sharded[name]
        if data.shape != self._masters[name].shape:
            raise RunFailed(f"{prefix}/{name} is not elementwise, so FSDP cannot shard it. Set engine.name=ddp.")
        mesh = parameter.device_mesh
        place = dict(zip(mesh.mesh_dim_names, mesh.get_coordinate(), strict=True))
        axis = parameter.placements[-1].dim if TENSOR in place and parameter.placements[-1].is_shard() else None
        parts, part = (1, 0) if axis is None else (world.tensor_parallel, world.tensor_rank)
        rows = shape[0] // (parts if axis == 0 else 1)
        copy = place.get(REPLICATE, 0)
        copies = mesh.size(0) if REPLICATE in place else 1
        if name in self._divided_experts:
            parts = self.options.config.engine.expert_parallel
            rows = len(parameter)
            part = world.rank_in_stage % parts
        elif axis is None and (TENSOR in place or mesh.size() < world.stage_size):
            # In a tensor-parallel block, each rank of the group has its own copy of a replicated weight.
            copy = copy * world.tensor_parallel + world.tensor_rank
            copies = copies * world.tensor_parallel
        size = math.prod(shape) // parts
        first_row = min(place[SHARD] * -(-rows // mesh.size(mesh.mesh_dim_names.index(SHARD))), rows)
        start = part * size + first_row * (size // rows)
        column_blocks = parts if axis == 1 else 1
        return TensorShard(
            f"{prefix}/{name}", shape, data, start, "spare" if copy else "sharded", column_blocks, (copy, copies)
        )


class FsdpEngine(FsdpEvalEngine, Engine):
    def forward_backward(self, micro_batches: list[MicroBatch], loss_of: LossOf, loss_scale: float) -> None:
        for micro_batch in micro_batches:
            # Replicas all-reduce their gradients only once a step, since that traffic crosses the nodes.
            self._wrapper.set_requires_all_reduce(micro_batch is micro_batches[-1])
            backward(self._wrapper(partial(loss_of, micro_batch=micro_batch)), loss_scale / self._ranks_sharing_loss)

    def step(self, loss_scale: float) -> float:
        self._take_gradients()
        counted = [m.grad for name, m in self._masters.items() if m.grad is not None and name in self._names_in_norm]
        squares = torch.nn.utils.get_total_norm(counted, foreach=True).to(self.world.accelerator.device).square()
        dist.all_reduce(squares)
        # The gradients are sums over the ranks, and each loss was scaled up for a mean.
        scale = loss_scale * self.world.dp_size
        return self.optimizer.clipped_step(squares.sqrt(), scale, self.options.config.train.grad_clip)

    def discard_gradients(self) -> bool:
        self._take_gradients()
        return super().discard_gradients()

    def set_trainable(self, trainable_since: dict[str, int]) -> None:
        for name, master in self._masters.items():
            master.requires_grad_(name in trainable_since)
        super().set_trainable(trainable_since)

    def _take_gradients(self) -> None:
        """Moves each gradient from FSDP's DTensor parameter to the master that the optimizer updates."""
        for name, master in self._masters.items():
            if (parameter := self._sharded[name]).grad is not None:
                master.grad = parameter.grad.to_local()
                parameter.grad = None

    @cached_property
    def _names_in_norm(self) -> set[str]:
        """The parameters that this rank adds to the gradient norm. Of the ranks that hold the same shard, one does."""
        shards = [*self.weights(), *self.base_weights()]
        return {shard.name.removeprefix("model/") for shard in shards if shard.spread == "sharded"}
