"""What evaluation and the training loop need from an engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from raynpu.config.schema import Config
from raynpu.data.batch_layout import BatchLayout
from raynpu.distributed.meta_init import allocate
from raynpu.distributed.tensor_shard import TensorShard
from raynpu.distributed.world import World
from raynpu.optim.optimizers import Optimizer, Role

Forward = Callable[[nn.Module], Any]


@dataclass(frozen=True)
class EngineOptions:
    config: Config[Any, Any]
    world: World
    precision: str
    layout: BatchLayout
    roles: dict[str, Role]
    deepspeed_tuning: dict[str, Any]
    # The modules that FSDP gathers one at a time, and torch's style for each that tensor parallelism divides.
    blocks: list[nn.Module]
    tensor_parallel_plan: dict[str, Any]


class ForwardWrapper(nn.Module):
    """Runs any function of the model as a forward pass, so that the engine's hooks enclose it."""

    def __init__(self, model: nn.Module, options: EngineOptions) -> None:
        super().__init__()
        self.model, self._options = model, options

    def forward(self, function: Forward) -> Any:
        # DeepSpeed switches off an autocast that encloses its engine.
        with self._options.world.accelerator.autocast(self._options.precision):
            return function(self.model)


class EvalEngine:
    """A model on this rank's device, with nothing to train it."""

    def __init__(self, model: nn.Module, options: EngineOptions) -> None:
        self.model, self.options, self.world = model, options, options.world
        self._buffer_names = stored_buffers(model)
        self._shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        self._enclosure: Any = ForwardWrapper(model, options)
        # The fp32 weights, or the parts of them that this rank updates.
        self._masters = dict(model.float().named_parameters())
        self._place(model)

    def infer(self, function: Forward) -> Any:
        """`function(model)` without gradients. Every rank must call this equally often."""
        with torch.no_grad():
            return self._enclosure(function)

    def pieces(self) -> list[TensorShard]:
        """This rank's state: fp32 weights as `model/NAME`, and an optimizer's as `optimizer/KEY/NAME`."""
        buffers = [
            TensorShard(f"model/{name}", tuple(buffer.shape), buffer, spread="own") for name, buffer in self._buffers()
        ]
        return [*self._parameter_pieces(), *buffers]

    def weights(self) -> list[TensorShard]:
        return [piece for piece in self.pieces() if piece.name.startswith("model/")]

    def refresh(self) -> None:
        """Bring the working weights in line after `pieces` were written to."""

    def share_buffers(self) -> None:
        """Give every rank rank 0's running statistics, which are the ones that a checkpoint holds."""
        if self.world.size > 1:
            for _, buffer in self._buffers():
                dist.broadcast(buffer, src=0)

    def _place(self, model: nn.Module) -> None:
        allocate(model.parameters(), self.world.accelerator.device)
        model.to(self.world.accelerator.device)
        self._masters = dict(model.named_parameters())

    def _parameter_pieces(self) -> Iterator[TensorShard]:
        for name, master in self._masters.items():
            yield self._piece("model", name, master.detach())

    def _piece(self, prefix: str, name: str, data: Tensor) -> TensorShard:
        return TensorShard(f"{prefix}/{name}", self._shapes[name], data)

    def _in_step(self, function: Forward, model: nn.Module) -> Any:
        """Sharded weights are gathered in each call of the model, so a rank that is done repeats its last one."""
        calls: list[Any] = []

        def any_rank_calls(calling: bool) -> bool:
            return bool(self.world.sum_on_host(torch.tensor(int(calling))))

        def announce(_: nn.Module, arguments: Any, keywords: Any) -> None:
            calls[:] = arguments, keywords
            any_rank_calls(True)

        with model.register_forward_pre_hook(announce, prepend=True, with_kwargs=True):
            result = function(model)
        while any_rank_calls(False):
            model(*calls[0], **calls[1])
        return result

    def _buffers(self) -> list[tuple[str, Tensor]]:
        return [(name, self.model.get_buffer(name)) for name in self._buffer_names]


class Engine(EvalEngine, ABC):
    def __init__(self, model: nn.Module, options: EngineOptions) -> None:
        super().__init__(model, options)
        self.optimizer = Optimizer(
            options.config.optimizer, self._masters, options.roles, self.world, options.precision
        )

    @abstractmethod
    def accumulate(self, loss_of: Forward, loss_scale: float, last: bool) -> None:
        """Add the gradient of `loss_of(model)`. Gradients are averaged over ranks."""

    @abstractmethod
    def step(self, loss_scale: float) -> float:
        """Clip and update. Returns the unscaled gradient norm; if that is not finite, nothing has changed."""

    def _parameter_pieces(self) -> Iterator[TensorShard]:
        yield from super()._parameter_pieces()
        for name, master in self._masters.items():
            for key, state in self.optimizer.state_of(master).items() if master.requires_grad else ():
                yield self._piece(f"optimizer/{key}", name, state)


def stored_buffers(model: nn.Module) -> list[str]:
    stored = model.state_dict(keep_vars=True)
    return [name for name, _ in model.named_buffers() if name in stored]


def create_replica(model: nn.Module, options: EngineOptions) -> EvalEngine:
    """ZeRO-3 needs an optimizer, so its models are evaluated through FSDP, or whole if FSDP cannot shard them."""
    engine = options.config.engine
    cannot_shard = engine.stage == 3 and any(parameter.ndim == 0 for parameter in model.parameters())
    if not engine.shards_weights or options.world.size == 1 or cannot_shard:
        return EvalEngine(model, options)
    from raynpu.engines.fsdp import FsdpEvalEngine

    return FsdpEvalEngine(model, options)


def create_engine(model: nn.Module, options: EngineOptions) -> Engine:
    engine: Engine
    if options.config.engine.stage:
        from raynpu.engines.zero import ZeroEngine

        engine = ZeroEngine(model, options)
    elif options.config.engine.name == "fsdp":
        from raynpu.engines.fsdp import FsdpEngine

        engine = FsdpEngine(model, options)
    else:
        from raynpu.engines.ddp import DdpEngine

        engine = DdpEngine(model, options)
    # This creates the optimizer's state, before torch would create it in its own way.
    engine.pieces()
    return engine
