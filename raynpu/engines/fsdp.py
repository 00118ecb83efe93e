"""torch's FSDP2 on a device mesh, with tensor parallelism as the mesh's innermost axis."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

from raynpu.accelerators.base import DTYPES
from raynpu.distributed.tensor_shard import TensorShard
from raynpu.engines.base import Engine, EvalEngine, Forward
from raynpu.errors import InputError


class FsdpEvalEngine(EvalEngine):
    def infer(self, function: Forward) -> Any:
        result = super().infer(lambda model: self._in_step(function, model))
        # FSDP keeps some weights gathered for a backward pass that will not come.
        for unit in self._units:
            unit.reshard()
        return result

    def _place(self, model: nn.Module) -> None:
        for name in (name for name, shape in self._shapes.items() if not shape):
            raise InputError(f"engine.name=fsdp cannot shard {name}, which has no axis. Give it the shape [1].")
        world, options = self.world, self.options
        on_every_node = math.gcd(*world.gather(world.info.local_size))
        span, degree = options.config.engine.shard_span(world.size, on_every_node), world.tensor_parallel
        # Weights that tensor parallelism leaves whole are sharded over its ranks too, so that none is held twice.
        whole_mesh = block_mesh = world.mesh(copy=world.size // span, shard=span)
        if degree > 1:
            mesh = world.mesh(copy=world.size // span, shard=span // degree, tensor=degree)
            parallelize_module(model, mesh["tensor"], options.tensor_parallel_plan, src_data_rank=None)
            block_mesh = mesh[("copy", "shard") if span < world.size else "shard"]
        # Rotary tables and other inputs stay in fp32, as under the other engines.
        policy = MixedPrecisionPolicy(DTYPES[options.precision], torch.float32, cast_forward_inputs=False)
        self._units: list[Any] = [*options.blocks, self._enclosure]
        for unit in self._units:
            is_split = unit is not self._enclosure and any(isinstance(p, DTensor) for p in unit.parameters())
            fully_shard(unit, mesh=block_mesh if is_split else whole_mesh, mp_policy=policy)
            # Not every HCCL has an averaging reduction.
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_unshard_in_backward(not isinstance(unit, nn.Embedding))
        if any(parameter.is_meta for parameter in model.parameters()):
            device = world.accelerator.device
            self._enclosure._apply(lambda tensor: torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor)
        self._sharded: dict[str, Any] = dict(model.named_parameters())
        # Plain views of the shards, which any optimizer takes and which spare it DTensor's dispatch.
        self._masters = {
            name: nn.Parameter(parameter.detach().to_local(), parameter.requires_grad)
            for name, parameter in self._sharded.items()
        }

    def _piece(self, prefix: str, name: str, data: Tensor) -> TensorShard:
        """Tensor parallelism cuts a tensor into equal parts, and FSDP cuts each part by rows."""
        shape, parameter = self._shapes[name], self._sharded[name]
        mesh = parameter.device_mesh
        place = dict(zip(mesh.mesh_dim_names, mesh.get_coordinate(), strict=True))
        axis = parameter.placements[-1].dim if "tensor" in place and parameter.placements[-1].is_shard() else None
        parts, part = (1, 0) if axis is None else (self.world.tensor_parallel, self.world.tensor_rank)
        size, rows = math.prod(shape) // parts, shape[0] // (parts if axis == 0 else 1)
        first_row = min(place["shard"] * -(-rows // mesh.size(mesh.mesh_dim_names.index("shard"))), rows)
        # Within a divided block, each rank of the group has its own copy of what is not divided.
        is_in_block = "tensor" in place or mesh.size() < self.world.size
        copy, copies = place.get("copy", 0), mesh.size(0) if "copy" in place else 1
        if is_in_block and axis is None:
            degree = self.world.tensor_parallel
            copy, copies = copy * degree + self.world.tensor_rank, copies * degree
        start, column_blocks = part * size + first_row * (size // rows), parts if axis == 1 else 1
        return TensorShard(
            f"{prefix}/{name}", shape, data, start, "spare" if copy else "sharded", column_blocks, (copy, copies)
        )


class FsdpEngine(FsdpEvalEngine, Engine):
    def accumulate(self, loss_of: Forward, loss_scale: float, last: bool) -> None:
        # Copies exchange their sums once a step, since that crosses the nodes.
        self._enclosure.set_requires_all_reduce(last)
        loss = self._enclosure(loss_of)
        (loss * loss_scale if loss_scale != 1 else loss).backward()

    def step(self, loss_scale: float) -> float:
        counted = []
        for name, master in self._masters.items():
            parameter = self._sharded[name]
            if parameter.grad is not None:
                master.grad, parameter.grad = parameter.grad.to_local(), None
                counted += [master.grad] if name in self._answered_for else []
        squares = torch.nn.utils.get_total_norm(counted, foreach=True).to(self.world.accelerator.device).square()
        dist.all_reduce(squares)
        return self.optimizer.clipped_step(squares.sqrt(), loss_scale, self.options.config.train.grad_clip)

    @cached_property
    def _answered_for(self) -> set[str]:
        return {piece.name.removeprefix("model/") for piece in self.weights() if piece.spread == "sharded"}
