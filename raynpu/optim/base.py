"""What an engine needs from an optimizer."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raynpu.distributed.tensor_shard import TensorShard


@dataclass(frozen=True)
class Role:
    """What the model's spec says of one parameter."""

    # Its share of the learning rate.
    rate_factor: float
    # Whether it is a matrix between hidden layers, which is what Muon is for.
    is_hidden_matrix: bool


class Optimizer(ABC):
    # What DeepSpeed is given.
    torch: Any

    def __init__(self, roles: dict[str, Role]) -> None:
        self._roles = roles
        # By each parameter's name, the tensor that is updated: the parameter, its shard, or its flat partition.
        self._masters: dict[str, Tensor] = {}
        self._since: dict[str, int] = {}

    def set_trainable(self, masters: dict[str, Any], since: dict[str, int]) -> None:
        """A parameter that stops training loses its state, and one that starts has none."""
        self._remove([name for name in self._masters if name not in masters])
        added = [name for name in masters if name not in self._masters]
        self._masters = dict(masters)
        self._since = since
        self._add(added)

    def use_partitions(self, partitions: dict[str, Tensor]) -> None:
        """ZeRO has put flat partitions in the parameters' place."""
        self._masters = partitions

    def use_shards(self, shards: dict[str, TensorShard]) -> None:  # noqa: B027
        """Which elements of each parameter this rank updates. All ranks call this together, after `set_trainable`."""

    def clipped_step(self, scaled_norm: Tensor, loss_scale: float, clip: float | None) -> float:
        """Unscale, clip, update and drop the gradients. Returns their norm; if that is not finite, nothing changes."""
        norm = scaled_norm.item() / loss_scale
        if math.isfinite(norm):
            for master in self._masters.values():
                # An unused parameter still decays, as it does in ZeRO's flat partitions.
                if master.grad is None:
                    master.grad = torch.zeros_like(master)
            factor = min((clip or math.inf) / (norm + 1e-6), 1.0) / loss_scale
            if factor != 1 and self._masters:
                torch._foreach_mul_([master.grad for master in self._masters.values()], factor)  # type: ignore[misc]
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
        """The tensors that are kept for a parameter, and that a checkpoint stores."""

    def describe_state(self) -> str | None:
        """As JSON, what a checkpoint must hold beside those tensors and the run's count of updates."""
        return None

    @abstractmethod
    def restore_state(self, updates: int, description: str | None) -> None:
        """Sets everything but the values of the tensors, which the caller then fills."""

    @abstractmethod
    def _add(self, names: list[str]) -> None: ...

    @abstractmethod
    def _remove(self, names: list[str]) -> None: ...

    @abstractmethod
    def _step(self) -> None: ...


def remove_parameters(optimizer: Any, parameters: list[Tensor]) -> None:
    removed = set(parameters)
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if parameter not in removed]
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
    for parameter in parameters:
        optimizer.state.pop(parameter, None)
