"""The interface that an engine needs from an optimizer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, optim

from raynpu.distributed.tensor_shard import TensorShard
from raynpu.distributed.torch_private import foreach_mul_


@dataclass(frozen=True)
class Role:
    """How the optimizer treats one parameter, according to the model's spec."""

    # What the learning rate is multiplied by.
    rate_factor: float
    # Whether it is a matrix between hidden layers, which is what Muon is for.
    is_hidden_matrix: bool


class Optimizer(ABC):
    """Updates this rank's master weights, and exposes the optimizer state by parameter name for checkpoints."""

    # The torch optimizer that DeepSpeed is given.
    torch: optim.Optimizer

    def __init__(self, roles: dict[str, Role]) -> None:
        self._roles = roles
        # By each parameter's name, the tensor that is updated: the parameter, its shard, or its flat partition.
        self._masters: dict[str, Tensor] = {}
        self._since: dict[str, int] = {}

    def set_trainable(self, masters: Mapping[str, Tensor], since: dict[str, int]) -> None:
        """Sets the tensors to update. `since` has the run's number of updates at which each began to train.

        A parameter that stops training loses its state, and one that starts has none.
        """
        self._remove([name for name in self._masters if name not in masters])
        added = [name for name in masters if name not in self._masters]
        self._masters = dict(masters)
        self._since = since
        self._add(added)

    def use_partitions(self, partitions: dict[str, Tensor]) -> None:
        """Replaces each parameter by the flat partition that ZeRO has put in its place."""
        self._masters = partitions

    def use_shards(self, shards: dict[str, TensorShard]) -> None:  # noqa: B027
        """Notes which elements of each parameter this rank updates. All ranks call this, after `set_trainable`."""

    def clipped_step(self, scaled_norm: Tensor, loss_scale: float, clip: float | None) -> float:
        """Unscales and clips the gradients, updates the weights, and drops the gradients.

        Returns the unscaled gradient norm. If that is not finite, the update is skipped.
        """
        norm = scaled_norm.item() / loss_scale
        if math.isfinite(norm):
            for master in self._masters.values():
                # An unused parameter still decays, as it does in ZeRO's flat partitions.
                if master.grad is None:
                    master.grad = torch.zeros_like(master)
            factor = min((clip or math.inf) / (norm + 1e-6), 1.0) / loss_scale
            if factor != 1 and self._masters:
                foreach_mul_([gradient_of(master) for master in self._masters.values()], factor)
            self._step()
        self.drop_gradients()
        return norm

    def drop_gradients(self) -> None:
        for master in self._masters.values():
            master.grad = None

    def create_state(self) -> None:  # noqa: B027
        """Creates whatever state can exist before the first update."""

    @abstractmethod
    def set_rate(self, rate: float) -> None: ...

    @abstractmethod
    def state_of(self, name: str) -> dict[str, Tensor]:
        """Returns a parameter's optimizer state: the tensors that a checkpoint stores."""

    def describe_state(self) -> str | None:
        """Returns as JSON what a checkpoint must hold beside the state's tensors and the run's number of updates."""
        return None

    @abstractmethod
    def restore_state(self, updates: int, description: str | None) -> None:
        """Restores everything but the values of the state's tensors, which the caller then fills."""

    @abstractmethod
    def _add(self, names: list[str]) -> None: ...

    @abstractmethod
    def _remove(self, names: list[str]) -> None: ...

    @abstractmethod
    def _step(self) -> None: ...


def gradient_of(master: Tensor) -> Tensor:
    """Returns the gradient of a master. During an update every master has one."""
    assert master.grad is not None
    return master.grad


def remove_parameters(optimizer: optim.Optimizer, parameters: list[Tensor]) -> None:
    """Removes parameters and their state from a torch optimizer, and any group that is left empty."""
    removed = set(parameters)
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if parameter not in removed]
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
    for parameter in parameters:
        optimizer.state.pop(parameter, None)
