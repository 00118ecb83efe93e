"""torch's optimizers, with state that exists before the first step so that a checkpoint can fill it."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from raynpu.config.optimization import AdadeltaConfig, AdamConfig, MuonConfig, OptimizerConfig, RmspropConfig, SgdConfig
from raynpu.distributed.world import World
from raynpu.optim.muon import Muon

# With a count this large, Adam's bias corrections are exactly 1.
_BEYOND_CORRECTION = 10**9
_MOST_MUON_RANKS = 8


@dataclass(frozen=True)
class Role:
    """What the task says of one parameter."""

    # Its share of the learning rate.
    rate_factor: float
    # Whether it is a matrix between hidden layers, which is what Muon is for.
    is_hidden_matrix: bool


class Optimizer:
    def __init__(
        self,
        config: OptimizerConfig,
        masters: dict[str, nn.Parameter],
        roles: dict[str, Role],
        world: World,
        precision: str,
    ) -> None:
        self._config, self._trainable = config, [master for master in masters.values() if master.requires_grad]
        members: defaultdict[tuple[bool, float, float], list[Tensor]] = defaultdict(list)
        # torch's fused Adam makes a copy, which it never reads, of each CPU gradient that has its channels last.
        self._views: dict[Tensor, Tensor] = {}
        for name, master in masters.items():
            if master.requires_grad:
                is_muon = isinstance(config, MuonConfig) and roles[name].is_hidden_matrix
                factor = roles[name].rate_factor * (1 if is_muon else getattr(config, "adamw_lr_factor", 1))
                if master.ndim == 4 and not master.is_contiguous() and not is_muon:
                    self._views[master] = master.detach().movedim(1, 3)
                decay = config.weight_decay if master.ndim > 1 else 0.0
                members[is_muon, factor, decay].append(self._views.get(master, master))
        plain, matrices = (
            [{"params": p, "rate_factor": f, "weight_decay": d} for (m, f, d), p in members.items() if m == is_muon]
            for is_muon in (False, True)
        )
        # Before the 950, torch_npu runs fused Adam on the CPU, though not fused AdamW (op-plugin, `_fused_adam_`).
        self._is_fused = isinstance(config, AdamConfig) and (config.name, world.accelerator.kind) != ("adam", "npu")
        self.torch = _build(config, plain or [{"params": [], "rate_factor": 1.0}], self._is_fused)
        self._muon = _build_muon(config, matrices, world, precision) if matrices else None
        self._matrices = {master for (is_muon, _, _), group in members.items() if is_muon for master in group}

    def set_rate(self, rate: float) -> None:
        for group in [*self.torch.param_groups, *(self._muon.param_groups if self._muon else ())]:
            group["lr"] = rate * group["rate_factor"]

    def clipped_step(self, scaled_norm: Tensor, loss_scale: float, clip: float | None) -> float:
        """Unscale, clip, update and drop the gradients. Returns their norm; if that is not finite, nothing changes."""
        norm = scaled_norm.item() / loss_scale
        if math.isfinite(norm):
            for master in self._trainable:
                # An unused parameter still decays, as it does in ZeRO's flat partitions.
                if master.grad is None:
                    master.grad = torch.zeros_like(master)
            factor = min((clip or math.inf) / (norm + 1e-6), 1.0) / loss_scale
            if factor != 1:
                torch._foreach_mul_([master.grad for master in self._trainable], factor)  # type: ignore[misc]
            for kernel, view in self._views.items():
                view.grad = kernel.grad.movedim(1, 3)  # type: ignore[union-attr]
            self.torch.step()
            if self._muon:
                self._muon.step()
        self.drop_gradients()
        return norm

    def drop_gradients(self) -> None:
        for tensor in (*self._trainable, *self._views.values()):
            tensor.grad = None

    def state_of(self, master: Tensor) -> dict[str, Tensor]:
        """The tensors kept for `master`, each of its shape. Under ZeRO, `master` is a flat partition."""
        if master in self._views:
            return {name: tensor.movedim(3, 1) for name, tensor in self.state_of(self._views[master]).items()}
        names = state_names(self._config, master in self._matrices)
        state = (self._muon if self._muon and master in self._matrices else self.torch).state[master]
        if not state:
            state.update({name: torch.zeros_like(master, requires_grad=False) for name in names})
            if not isinstance(self._config, SgdConfig):
                # Only a fused optimizer counts on the device.
                device = master.device if self._is_fused else "cpu"
                state["step"] = torch.full((), self._count(0), dtype=torch.float32, device=device)
        return {name: state[name] for name in names}

    def set_updates(self, updates: int) -> None:
        for state in self.torch.state.values():
            if "step" in state:
                state["step"].fill_(self._count(updates))

    def _count(self, updates: int) -> int:
        return updates if getattr(self._config, "bias_correction", True) else _BEYOND_CORRECTION


def state_names(config: OptimizerConfig, is_hidden_matrix: bool) -> tuple[str, ...]:
    if isinstance(config, MuonConfig) and is_hidden_matrix:
        return ("momentum_buffer",)
    if isinstance(config, AdamConfig):
        return ("exp_avg", "exp_avg_sq")
    if isinstance(config, AdadeltaConfig):
        return ("square_avg", "acc_delta")
    momentum = ("momentum_buffer",) if config.momentum else ()
    return momentum if isinstance(config, SgdConfig) else ("square_avg", *momentum)


def _build_muon(config: Any, groups: list[dict[str, Any]], world: World, precision: str) -> Muon:
    # A model has few matrices of one shape, so more ranks than a node's would only exchange padding.
    ranks = max(count for count in range(1, _MOST_MUON_RANKS + 1) if world.size % count == 0)
    group = world.mesh(copy=world.size // ranks, share=ranks).get_group("share") if ranks > 1 else None
    is_fast = precision == "bf16" and world.accelerator.default_precision() == "bf16"
    return Muon(groups, config, torch.bfloat16 if is_fast else torch.float32, group)


def _build(config: OptimizerConfig, groups: list[dict[str, Any]], fused: bool) -> torch.optim.Optimizer:
    if isinstance(config, AdamConfig):
        adam = torch.optim.Adam if config.name == "adam" else torch.optim.AdamW
        return adam(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=fused, foreach=not fused)
    if isinstance(config, AdadeltaConfig):
        return torch.optim.Adadelta(groups, lr=config.lr, rho=config.rho, eps=config.eps)
    if isinstance(config, RmspropConfig):
        return torch.optim.RMSprop(groups, lr=config.lr, alpha=config.alpha, eps=config.eps, momentum=config.momentum)
    return torch.optim.SGD(groups, lr=config.lr, momentum=config.momentum, nesterov=config.nesterov)
