"""The user's optimizer, as `optimizer.name=package.module:Class` names it.

Its class is instantiated at the first update or on a resume, since a constructor may read the weights or create state.
Parameters that began to train together share one instance. Under ZeRO each flat partition has its own, since
DeepSpeed steps one at a time, and an instance may count its calls.
"""

import inspect
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from raynpu.config.arguments import resolved
from raynpu.config.optimization import CustomOptimizerConfig
from raynpu.distributed.tensor_shard import keep_storage
from raynpu.errors import InputError
from raynpu.optim import state_codec
from raynpu.optim.base import Optimizer, Role, remove_parameters
from raynpu.plugins import check_arguments, load_class

# The entries of a parameter group that raynpu sets.
_MANAGED_KEYS = ("params", "lr", "rate_factor")


def optimizer_class(config: CustomOptimizerConfig) -> Callable[..., torch.optim.Optimizer]:
    """Imports the user's optimizer class, and checks that it takes the configured arguments."""
    cls = load_class(config.name, "optimizer.name", torch.optim.Optimizer, "torch.optim.Optimizer")
    parameters = inspect.signature(cls).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if config.weight_decay and "weight_decay" not in parameters and not takes_any:
        raise InputError(f"optimizer.name={config.name} takes no weight_decay. Set optimizer.weight_decay=null.")
    check_arguments(cls, config.name, "optimizer.name", {"lr": config.lr, **config.arguments}, positional=[[]])
    return cls


class CustomOptimizer(Optimizer):
    def __init__(
        self,
        config: CustomOptimizerConfig,
        masters: Mapping[str, Tensor],
        since: dict[str, int],
        roles: dict[str, Role],
    ) -> None:
        super().__init__(roles)
        self._config = config
        self._class = optimizer_class(config)
        self._rate = config.lr
        self._decays: dict[str, bool] = {}
        self._is_partitioned = False
        self._instances: dict[Hashable, torch.optim.Optimizer] = {}
        # By the id of each group of an instance, its entries as they were constructed.
        self._constructed: dict[int, dict[str, object]] = {}
        self.set_trainable(masters, since)
        self.torch = _DeepSpeedAdapter(self._groups(list(masters)), self._step_tensors)

    def use_partitions(self, partitions: dict[str, Tensor]) -> None:
        super().use_partitions(partitions)
        self._is_partitioned = True

    def set_rate(self, rate: float) -> None:
        self._rate = rate

    def state_of(self, name: str) -> dict[str, Tensor]:
        return self._encode(name, self._elementwise_keys() if self._masters[name].ndim == 0 else set())[1]

    def describe_state(self) -> str:
        keys = self._elementwise_keys()
        names = [name for name in self._masters if self._key_of(name) in self._instances]
        return json.dumps({name: self._encode(name, keys)[0] for name in names})

    def restore_state(self, updates: int, description: str | None) -> None:
        for name, stored in json.loads(description or "{}").items():
            # A parameter that has only just begun to train has no state, whatever it had before.
            if name in self._masters and self._since[name] < updates:
                instance = self._instance_of(name)
                master = self._masters[name]
                instance.state[master] = state_codec.decode(stored["state"], master)
                _group_of(instance, master).update(state_codec.decode(stored["group"], master))

    def _encode(self, name: str, elementwise_keys: set[str]) -> tuple[dict[str, object], dict[str, Tensor]]:
        """Returns a parameter's state and changed group entries as JSON, and the tensors that the JSON refers to."""
        instance = self._instances.get(self._key_of(name))
        master = self._masters[name]
        if instance is None:
            return {}, {}
        group = _group_of(instance, master)
        constructed = self._constructed[id(group)]
        # What the optimizer has not changed follows the config, so that a resumed run may change it.
        changed = {
            key: value
            for key, value in group.items()
            if key not in _MANAGED_KEYS and (isinstance(value, Tensor) or constructed.get(key, ...) is not value)
        }
        encoder = state_codec.Encoder(self._config.name, master, elementwise_keys)
        state = encoder.encode(instance.state.get(master, {}))
        return {"state": state, "group": encoder.encode(changed, "group.")}, encoder.tensors

    def _elementwise_keys(self) -> set[str]:
        """Returns the state keys whose tensors have their parameter's shape.

        For a scalar parameter, only the other parameters show whether a key is a moment or a counter.
        """
        return {
            key
            for instance in self._instances.values()
            for master, state in instance.state.items()
            if isinstance(master, Tensor) and master.ndim
            for key, value in state.items()
            if isinstance(value, Tensor) and value.shape == master.shape
        }

    def _add(self, names: list[str]) -> None:
        self._decays |= {name: self._masters[name].ndim > 1 for name in names}
        # Parameters may start and stop between two updates, and an instance that has not stepped can be made anew.
        for name in names:
            self._instances.pop(self._key_of(name), None)

    def _remove(self, names: list[str]) -> None:
        for key, instance in list(self._instances.items()):
            remove_parameters(instance, [self._masters[name] for name in names])
            if not instance.param_groups:
                del self._instances[key]

    def _step(self) -> None:
        self._step_tensors(set(self._masters.values()))

    def _step_tensors(self, tensors: set[Tensor]) -> None:
        """Steps each instance that updates one of `tensors`."""
        one_name_each = {self._key_of(name): name for name, master in self._masters.items() if master in tensors}
        for name in one_name_each.values():
            instance = self._instance_of(name)
            for group in instance.param_groups:
                group["lr"] = self._rate * group["rate_factor"]
            storages = {tensor: tensor.data for group in instance.param_groups for tensor in group["params"]}
            instance.step()
            for tensor, data in storages.items():
                keep_storage(tensor, data)

    def _key_of(self, name: str) -> Hashable:
        """Returns the key of the instance that updates a parameter."""
        return id(self._masters[name]) if self._is_partitioned else self._since[name]

    def _instance_of(self, name: str) -> torch.optim.Optimizer:
        config = self._config
        key = self._key_of(name)
        if key not in self._instances:
            groups = self._groups([other for other in self._masters if self._key_of(other) == key])
            decay = {"weight_decay": config.weight_decay} if config.weight_decay else {}
            self._instances[key] = instance = self._class(groups, lr=config.lr, **decay, **resolved(config.arguments))
            self._constructed |= {id(group): dict(group) for group in instance.param_groups}
        return self._instances[key]

    def _groups(self, names: list[str]) -> list[dict[str, object]]:
        """Builds a parameter group for each combination of rate factor, weight decay and first update."""
        weight_decay = self._config.weight_decay
        # A dict keeps the order, and lists a flat partition once.
        members: defaultdict[tuple[float, float | None, int], dict[Tensor, None]] = defaultdict(dict)
        for name in names:
            decay = weight_decay if weight_decay is None or self._decays[name] else 0.0
            group = self._roles[name].rate_factor, decay, self._since[name]
            members[group][self._masters[name]] = None
        return [
            {"params": list(tensors), "rate_factor": factor} | ({} if decay is None else {"weight_decay": decay})
            for (factor, decay, _), tensors in members.items()
        ]


class _DeepSpeedAdapter(torch.optim.Optimizer):
    """The optimizer that DeepSpeed sees. DeepSpeed puts the partitions to update into its groups, and calls `step`."""

    def __init__(self, groups: ParamsT, step_tensors: Callable[[set[Tensor]], None]) -> None:
        super().__init__(groups, {"lr": 0.0})
        self._step_tensors = step_tensors

    def step(self) -> None:  # type: ignore[override]
        self._step_tensors({tensor for group in self.param_groups for tensor in group["params"]})


def _group_of(instance: torch.optim.Optimizer, master: Tensor) -> dict[str, Any]:
    return next(group for group in instance.param_groups if any(master is other for other in group["params"]))
