"""torch's optimizers, with state that exists before the first step so that a checkpoint can fill it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from raynpu.config.schema import AdamConfig, OptimizerConfig

# With a count this large, Adam's bias corrections are exactly 1.
_BEYOND_CORRECTION = 10**9


class Optimizer:
    def __init__(self, config: OptimizerConfig, parameters: Iterable[nn.Parameter]) -> None:
        self._config = config
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trainable if p.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.torch = _build(config, [group for group in groups if group["params"]])

    def set_rate(self, rate: float) -> None:
        for group in self.torch.param_groups:
            group["lr"] = rate

    def state_of(self, master: Tensor) -> dict[str, Tensor]:
        """The tensors kept for `master`, each of its shape. Under ZeRO, `master` is a flat partition."""
        state = self.torch.state[master]
        if not state:
            state.update({name: torch.zeros_like(master, requires_grad=False) for name in state_names(self._config)})
            if isinstance(self._config, AdamConfig):
                state["step"] = torch.full((), self._count(0), dtype=torch.float32, device=master.device)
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
    return ("momentum_buffer",) if config.momentum else ()


def _build(config: OptimizerConfig, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    if isinstance(config, AdamConfig):
        adam = torch.optim.Adam if config.name == "adam" else torch.optim.AdamW
        return adam(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)
    return torch.optim.SGD(groups, lr=config.lr, momentum=config.momentum, nesterov=config.nesterov)
