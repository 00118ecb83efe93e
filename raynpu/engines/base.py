"""The interface that evaluation and the training loop need from an engine."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from raynpu.config.layers import Tree
from raynpu.config.schema import Config
from raynpu.data.batch_layout import BatchLayout
from raynpu.data.loader import MicroBatch
from raynpu.distributed.meta_init import allocate
from raynpu.distributed.tensor_shard import TensorShard
from raynpu.distributed.world import World
from raynpu.optim.base import Role
from raynpu.optim.optimizers import create_optimizer
from raynpu.parallel.apply import Forward, ParallelModel

T = TypeVar("T")


class LossOf(Protocol):
    """Runs the model on a micro-batch, and returns the loss to backpropagate."""

    def __call__(self, model: nn.Module, micro_batch: MicroBatch) -> Tensor: ...


@dataclass(frozen=True)
class EngineOptions:
    config: Config
    world: World
    precision: str
    layout: BatchLayout
    roles: dict[str, Role]
    # The parameters that train, each with the run's number of updates at the time when it was unfrozen.
    trainable_since: dict[str, int]
    deepspeed_tuning: Tree
    # The frozen parameters whose values a LoRA run reads from its base model, and does not save.
    base_weight_names: frozenset[str] = frozenset()


class EvalEngine:
    """Holds a model on this rank's device for inference, without an optimizer."""

    def __init__(self, parallel: ParallelModel, options: EngineOptions) -> None:
        self.model = parallel.model
        self.options = options
        self.world = options.world
        self._wrapper: Any = parallel.wrapper
        self._shapes = parallel.shapes
        self._fsdp_units = parallel.fsdp_units
        self._base_weight_names = options.base_weight_names
        self._buffer_names = stored_buffers(self.model)
        # The fp32 weights, or the parts of them that this rank updates.
        self._masters = self._place_masters()

    def infer(self, function: Forward[T]) -> T:
        """Returns `function(model)`, computed without gradients. Every rank must call this equally often."""
        with torch.no_grad():
            return self._wrapper(function)

    def shards(self) -> list[TensorShard]:
        """Returns this rank's state: fp32 weights as `model/NAME`, and optimizer state as `optimizer/KEY/NAME`."""
        return self.weights()

    def weights(self) -> list[TensorShard]:
        """Returns this rank's shards of the parameters and buffers that a checkpoint holds."""
        buffers = [
            TensorShard(f"model/{name}", tuple(buffer.shape), buffer, spread="own") for name, buffer in self._buffers()
        ]
        return [
            *self._parameter_shards([name for name in self._masters if name not in self._base_weight_names]),
            *buffers,
        ]

    def base_weights(self) -> list[TensorShard]:
        """Returns the shards of a LoRA run's frozen base weights, which are not saved and may be in half precision."""
        return list(self._parameter_shards([name for name in self._masters if name in self._base_weight_names]))

    def whole_weight(self, name: str) -> Tensor:
        """Returns a full, unsharded copy of a parameter. Every rank must call this."""
        return self.model.get_parameter(name).detach().clone()

    def refresh(self) -> None:
        """Updates the weights that the model computes with, after the tensors of `shards` were written to."""

    def broadcast_buffers(self) -> None:
        """Gives every rank rank 0's running statistics, which are the ones that a checkpoint holds."""
        if self.world.size > 1:
            for _, buffer in self._buffers():
                dist.broadcast(buffer, src=0)

    def _place_masters(self) -> dict[str, nn.Parameter]:
        """Moves the model to the device, and returns its master weights by name."""
        allocate(self.model.parameters(), self.world.accelerator.device)
        return dict(self.model.to(self.world.accelerator.device).named_parameters())

    def _parameter_shards(self, names: list[str]) -> Iterator[TensorShard]:
        for name in names:
            yield self._shard("model", name, self._masters[name].detach())

    def _shard(self, prefix: str, name: str, data: Tensor) -> TensorShard:
        """Describes `data`, which is laid out like this rank's part of the parameter `name`, as a shard."""
        return TensorShard(f"{prefix}/{name}", tuple(data.shape), data)

    def _in_lockstep(self, function: Forward[T], model: nn.Module) -> T:
        """Returns `function(model)`, and makes all ranks call the model equally often.

        Each call all-gathers the sharded weights, so a rank that is done repeats its last call until all are.
        """
        calls: list[Any] = []

        def announce(_: nn.Module, arguments: tuple[object, ...], keywords: dict[str, object]) -> None:
            calls[:] = arguments, keywords
            self.world.any_rank(True)

        with model.register_forward_pre_hook(announce, prepend=True, with_kwargs=True):
            result = function(model)
        while self.world.any_rank(False):
            model(*calls[0], **calls[1])
        return result

    def _buffers(self) -> list[tuple[str, Tensor]]:
        return [(name, self.model.get_buffer(name)) for name in self._buffer_names]


class Engine(EvalEngine, ABC):
    """Trains a model: it owns the optimizer, and runs the passes and the update of each step."""

    # Whether `set_trainable` works. Where it does not, the workers restart to build another engine.
    can_change_trainable = True

    def __init__(self, parallel: ParallelModel, options: EngineOptions) -> None:
        super().__init__(parallel, options)
        self.trainable_since = options.trainable_since
        # Called after `set_trainable`, which may add to `weights`.
        self.on_trainable_change: Callable[[], None] = lambda: None
        self.optimizer = create_optimizer(
            options.config,
            self._trainable_masters(),
            self.trainable_since,
            options.roles,
            self.world,
            options.precision,
        )

    @abstractmethod
    def forward_backward(self, micro_batches: list[MicroBatch], loss_of: LossOf, loss_scale: float) -> None:
        """Computes the gradient of a step's losses, summed over its micro-batches and averaged over the ranks."""

    @abstractmethod
    def step(self, loss_scale: float) -> float:
        """Clips the gradients and updates the weights.

        Returns the unscaled gradient norm. If that is not finite, nothing has changed.
        """

    def discard_gradients(self) -> bool:
        """Ends a step without an update. Returns whether the gradients were finite on this rank."""
        gradients = [master.grad for master in self._masters.values() if master.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        self.optimizer.drop_gradients()
        return math.isfinite(norm.item())

    def close(self) -> None:
        """Removes whatever would keep the engine's memory taken after the last reference to it is gone."""

    def prepare_optimizer(self) -> None:
        """Creates the optimizer state and tells the optimizer its shards. Every rank calls this on a new engine."""
        self.optimizer.create_state()
        self.optimizer.use_shards(self._master_shards())

    def set_trainable(self, trainable_since: dict[str, int]) -> None:
        """Changes which parameters train. Every rank calls this between steps, after setting `requires_grad` alike."""
        self.trainable_since = trainable_since
        self.optimizer.set_trainable(self._trainable_masters(), trainable_since)
        self.optimizer.use_shards(self._master_shards())
        # Once a weight has trained, it is saved even after it is frozen again.
        self._base_weight_names = self._base_weight_names.difference(trainable_since)
        self.on_trainable_change()

    def shards(self) -> list[TensorShard]:
        return [*self.weights(), *self.optimizer_shards()]

    def optimizer_shards(self) -> list[TensorShard]:
        return [
            self._shard(f"optimizer/{key}", name, state)
            for name in self._trainable_masters()
            for key, state in self.optimizer.state_of(name).items()
        ]

    def _master_shards(self) -> dict[str, TensorShard]:
        """Returns for each parameter that may train a view of the tensor that the optimizer updates, possibly empty."""
        return {name: self._shard("model", name, master.detach()) for name, master in self._masters.items()}

    def _trainable_masters(self) -> dict[str, nn.Parameter]:
        return {name: master for name, master in self._masters.items() if name in self.trainable_since}


def backward(loss: Tensor, loss_scale: float) -> None:
    # A micro-batch may skip every branch that trains.
    if loss.requires_grad:
        (loss * loss_scale if loss_scale != 1 else loss).backward()


def stored_buffers(model: nn.Module) -> list[str]:
    """Returns the names of the persistent buffers, which are those in the state dict."""
    stored = model.state_dict(keep_vars=True)
    return [name for name, _ in model.named_buffers() if name in stored]
