"""torch's optimizers, with state that exists before the first step so that a checkpoint can fill it."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from raynpu.config.schema import AdadeltaConfig, AdamConfig, OptimizerConfig, RmspropConfig, SgdConfig

# With a count this large, Adam's bias corrections are exactly 1.
_BEYOND_CORRECTION = 10**9


class Optimizer:
    def __init__(
        self, config: OptimizerConfig, masters: dict[str, nn.Parameter], rate_factor: Callable[[str], float]
    ) -> None:
        """`rate_factor` gives a parameter's share of the learning rate, by its name."""
        self._config = config
        groups: defaultdict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
        for name, parameter in masters.items():
            if parameter.requires_grad:
                groups[rate_factor(name), config.weight_decay if parameter.ndim > 1 else 0.0].append(parameter)
        self.torch = _build(
            config,
            [{"params": p, "rate_factor": factor, "weight_decay": decay} for (factor, decay), p in groups.items()],
        )

    def set_rate(self, rate: float) -> None:
        for group in self.torch.param_groups:
            group["lr"] = rate * group["rate_factor"]

    def clipped_step(self, scaled_norm: Tensor, loss_scale: float, clip: float | None) -> float:
        """Unscale, clip, update and drop the gradients. Returns their norm; if that is not finite, nothing changes."""
        norm = scaled_norm.item() / loss_scale
        if math.isfinite(norm):
            masters = [master for group in self.torch.param_groups for master in group["params"]]
            for master in masters:
                # An unused parameter still decays, as it does in ZeRO's flat partitions.
                if master.grad is None:
                    master.grad = torch.zeros_like(master)
            factor = min((clip or math.inf) / (norm + 1e-6), 1.0) / loss_scale
            if factor != 1:
                torch._foreach_mul_([master.grad for master in masters], factor)
            self.torch.step()
        self.torch.zero_grad()
        return norm

    def state_of(self, master: Tensor) -> dict[str, Tensor]:
        """The tensors kept for `master`, each of its shape. Under ZeRO, `master` is a flat partition."""
        state = self.torch.state[master]
        if not state:
            state.update({name: torch.zeros_like(master, requires_grad=False) for name in state_names(self._config)})
            if not isinstance(self._config, SgdConfig):
                # Only a fused optimizer counts on the device.
                device = master.device if isinstance(self._config, AdamConfig) else "cpu"
                state["step"] = torch.full((), self._count(0), dtype=torch.float32, device=device)
        return {name: state[name] for name in state_names(self._config)}

    def set_updates(self, updates: int) -> None:
        for state in self.torch.state.values():
            if "step" in state:
                state["step"].fill_(self._count(updates))

    def _count(self, updates: int) -> int:
        return updates if getattr(self._config, "bias_correction", True) else _BEYOND_CORRECTION


def state_names(config: OptimizerConfig) -> tuple[str, ...]:
    if isinstance(config, AdamConfig):
        return ("exp_avg", "exp_avg_sq")
    if isinstance(config, AdadeltaConfig):
        return ("square_avg", "acc_delta")
    momentum = ("momentum_buffer",) if config.momentum else ()
    return momentum if isinstance(config, SgdConfig) else ("square_avg", *momentum)


def _build(config: OptimizerConfig, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    if isinstance(config, AdamConfig):
        adam = torch.optim.Adam if config.name == "adam" else torch.optim.AdamW
        return adam(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)
    if isinstance(config, AdadeltaConfig):
        return torch.optim.Adadelta(groups, lr=config.lr, rho=config.rho, eps=config.eps)
    if isinstance(config, RmspropConfig):
        return torch.optim.RMSprop(groups, lr=config.lr, alpha=config.alpha, eps=config.eps, momentum=config.momentum)
    return torch.optim.SGD(groups, lr=config.lr, momentum=config.momentum, nesterov=config.nesterov)
