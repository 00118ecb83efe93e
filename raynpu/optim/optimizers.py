"""The built-in optimizers. Their state is created before the first step, so that a checkpoint can fill it."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from raynpu.config.optimization import (
    AdadeltaConfig,
    AdamConfig,
    BuiltInOptimizerConfig,
    CustomOptimizerConfig,
    MuonConfig,
    RmspropConfig,
    SgdConfig,
)
from raynpu.config.schema import Config, EngineConfig
from raynpu.distributed.tensor_shard import TensorShard
from raynpu.distributed.world import World
from raynpu.optim.base import Optimizer, Role, remove_parameters
from raynpu.optim.custom import CustomOptimizer
from raynpu.optim.muon import Muon
from raynpu.optim.sharded_muon import ShardedMuon

# With a count this large, Adam's bias corrections are exactly 1.
_BEYOND_CORRECTION = 10**9
MAX_MUON_RANKS = 8


def create_optimizer(
    config: Config,
    masters: Mapping[str, Tensor],
    since: dict[str, int],
    roles: dict[str, Role],
    world: World,
    precision: str,
) -> Optimizer:
    if isinstance(config.optimizer, CustomOptimizerConfig):
        return CustomOptimizer(config.optimizer, masters, since, roles)
    return BuiltInOptimizer(config.optimizer, masters, since, roles, world, precision, config.engine)


class BuiltInOptimizer(Optimizer):
    """One of torch's optimizers, or Muon for the hidden matrices with AdamW for the other parameters."""

    def __init__(
        self,
        config: BuiltInOptimizerConfig,
        masters: Mapping[str, Tensor],
        since: dict[str, int],
        roles: dict[str, Role],
        world: World,
        precision: str,
        engine: EngineConfig | None = None,
    ) -> None:
        super().__init__(roles)
        self._config = config
        self._engine = engine or EngineConfig()
        # Before the 950, torch_npu runs fused Adam on the CPU, though not fused AdamW (op-plugin, `_fused_adam_`).
        self._is_fused = isinstance(config, AdamConfig) and (config.name, world.accelerator.kind) != ("adam", "npu")
        # torch refuses an optimizer without a group. `set_trainable` replaces this empty one.
        self._optimizers: list[torch.optim.Optimizer] = [_build(config, [{"params": []}], self._is_fused)]
        if isinstance(config, MuonConfig):
            self._optimizers.append(_build_muon(config, [{"params": []}], world, precision, self._engine.is_ddp))
        # Without state for now, since the engine may yet put partitions in these parameters' place.
        super().set_trainable(masters, since)
        self.torch = (
            _CombinedOptimizer(self._optimizers)
            if len(self._optimizers) > 1 and self._engine.stage
            else self._optimizers[0]
        )

    def set_trainable(self, masters: Mapping[str, Tensor], since: dict[str, int]) -> None:
        super().set_trainable(masters, since)
        self.create_state()

    def use_shards(self, shards: dict[str, TensorShard]) -> None:
        if isinstance(muon := self._optimizers[-1], ShardedMuon):
            matrices = {name: shard for name, shard in shards.items() if self._roles[name].is_hidden_matrix}
            masters = {name: master for name, master in self._masters.items() if self._roles[name].is_hidden_matrix}
            muon.plan(matrices, masters, one_at_a_time=self._engine.stage > 0)

    def set_rate(self, rate: float) -> None:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate * group["rate_factor"]

    def create_state(self) -> None:
        for name, master in self._masters.items():
            state = self._optimizer_of(name).state[master]
            if state:
                continue
            state |= {key: torch.zeros_like(master, requires_grad=False) for key in self._state_names(name)}
            if not isinstance(self._config, SgdConfig):
                # Only a fused optimizer keeps its step count on the device.
                device = master.device if self._is_fused else "cpu"
                state["step"] = torch.full((), self._step_count(0), dtype=torch.float32, device=device)

    def state_of(self, name: str) -> dict[str, Tensor]:
        state = self._optimizer_of(name).state[self._masters[name]]
        return {key: state[key] for key in self._state_names(name)}

    def restore_state(self, updates: int, description: str | None) -> None:
        for name, master in self._masters.items():
            if (step := self._optimizer_of(name).state[master].get("step")) is not None:
                step.fill_(self._step_count(updates - self._since[name]))

    def _add(self, names: list[str]) -> None:
        # ZeRO keeps one step count for a group, so parameters that began to train at different steps get separate ones.
        members: defaultdict[tuple[torch.optim.Optimizer, float, float, int], list[Tensor]] = defaultdict(list)
        for name in names:
            master = self._masters[name]
            optimizer = self._optimizer_of(name)
            factor = self._roles[name].rate_factor
            if isinstance(self._config, MuonConfig) and optimizer is self._optimizers[0]:
                factor *= self._config.adamw_lr_factor
            decay = self._config.weight_decay if master.ndim > 1 else 0.0
            members[optimizer, factor, decay, self._since[name]].append(master)
        for (optimizer, factor, decay, _), group in members.items():
            optimizer.add_param_group({"params": group, "rate_factor": factor, "weight_decay": decay})

    def _remove(self, names: list[str]) -> None:
        for optimizer in self._optimizers:
            remove_parameters(optimizer, [self._masters[name] for name in names])

    def _step(self) -> None:
        for optimizer in self._optimizers:
            optimizer.step()

    def _optimizer_of(self, name: str) -> torch.optim.Optimizer:
        """Returns the torch optimizer of a parameter. Muon, if it is used, takes the hidden matrices."""
        return self._optimizers[-1 if self._roles[name].is_hidden_matrix else 0]

    def _state_names(self, name: str) -> tuple[str, ...]:
        return state_names(self._config, self._roles[name].is_hidden_matrix)

    def _step_count(self, updates: int) -> int:
        """Returns the state's `step` after this many updates. Without bias correction it is a huge number."""
        return updates if getattr(self._config, "bias_correction", True) else _BEYOND_CORRECTION


class _CombinedOptimizer(torch.optim.Optimizer):
    """Presents several optimizers as one, since DeepSpeed takes only one.

    DeepSpeed leaves in `param_groups` only the partition that it wants updated.
    """

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        super().__init__([{"params": []}], {})
        self._optimizers = optimizers
        self.param_groups = [group for optimizer in optimizers for group in optimizer.param_groups]

    def step(self) -> None:  # type: ignore[override]
        wanted = {id(group) for group in self.param_groups}
        for optimizer in self._optimizers:
            groups = optimizer.param_groups
            optimizer.param_groups = [group for group in groups if id(group) in wanted]
            optimizer.step()
            optimizer.param_groups = groups


def state_names(config: BuiltInOptimizerConfig, is_hidden_matrix: bool) -> tuple[str, ...]:
    """Returns the keys of the elementwise state tensors that the optimizer keeps for a parameter."""
    if isinstance(config, MuonConfig) and is_hidden_matrix:
        return ("momentum_buffer",)
    if isinstance(config, AdamConfig):
        return ("exp_avg", "exp_avg_sq")
    if isinstance(config, AdadeltaConfig):
        return ("square_avg", "acc_delta")
    momentum = ("momentum_buffer",) if config.momentum else ()
    return momentum if isinstance(config, SgdConfig) else ("square_avg", *momentum)


def _build_muon(
    config: MuonConfig, groups: ParamsT, world: World, precision: str, is_whole: bool
) -> torch.optim.Optimizer:
    is_fast = precision == "bf16" and world.accelerator.default_precision() == "bf16"
    dtype = torch.bfloat16 if is_fast else torch.float32
    if not is_whole:
        return ShardedMuon(groups, config, dtype, world)
    # A model has few matrices of one shape, so more ranks than a node's would only exchange padding.
    ranks = max(count for count in range(1, MAX_MUON_RANKS + 1) if world.size % count == 0)
    group = world.mesh(replicate=world.size // ranks, share=ranks).get_group("share") if ranks > 1 else None
    return Muon(groups, config, dtype, group)


def _build(config: BuiltInOptimizerConfig, groups: ParamsT, fused: bool) -> torch.optim.Optimizer:
    if isinstance(config, AdamConfig):
        adam = torch.optim.Adam if config.name == "adam" else torch.optim.AdamW
        return adam(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=fused, foreach=not fused)
    if isinstance(config, AdadeltaConfig):
        return torch.optim.Adadelta(groups, lr=config.lr, rho=config.rho, eps=config.eps)
    if isinstance(config, RmspropConfig):
        return torch.optim.RMSprop(groups, lr=config.lr, alpha=config.alpha, eps=config.eps, momentum=config.momentum)
    return torch.optim.SGD(groups, lr=config.lr, momentum=config.momentum, nesterov=config.nesterov)
