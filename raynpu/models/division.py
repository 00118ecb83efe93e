"""How a model is divided among ranks, beyond what FSDP does to any model. This default allows no division."""

import copy
from typing import Any, Self

import torch
from torch import nn

from raynpu.config.engine import EngineConfig
from raynpu.config.schema import Config
from raynpu.distributed.stage_links import StageLinks
from raynpu.errors import InputError
from raynpu.models.anatomy import Anatomy
from raynpu.models.hook_agreement import HookAgreement
from raynpu.models.pipeline import Stage


class Division:
    """Each `divide_` method is called only for a degree above 1 that `check` has allowed."""

    def __init__(self, config: Config[Any, Any]) -> None:
        self._config, self._engine = config, config.engine

    def with_engine(self, engine: EngineConfig) -> Self:
        """The same model under other degrees."""
        other = copy.copy(self)
        other._engine = engine
        return other

    def check(self) -> None:
        if name := next(iter(self._engine.degrees), None):
            raise InputError(f"engine.{name} must be 1: task={self._config.task} has no plan for it.")

    @property
    def has_partial_gradients(self) -> bool:
        """Under tensor parallelism, whether a weight that is not divided gets a part of its gradient on each rank.

        Otherwise each of them computes all of it.
        """
        return False

    def tensor_parallel_degrees(self) -> list[int]:
        return [1]

    def anatomy(self) -> Anatomy | None:
        """None for a model whose layers are not known."""
        return None

    def hook_agreement(self, model: nn.Module) -> HookAgreement:
        return HookAgreement()

    def expert_modules(self, model: nn.Module) -> list[nn.Module]:
        """Those that hold a layer's stacked experts."""
        return []

    def divide_tensors(self, model: nn.Module, mesh: Any) -> None:
        raise NotImplementedError

    def divide_experts(self, model: nn.Module, group: Any) -> None:
        raise NotImplementedError

    def divide_context(self, model: nn.Module, group: Any) -> None:
        raise NotImplementedError

    def divide_layers(self, model: nn.Module, links: StageLinks, dtype: torch.dtype) -> Stage:
        raise NotImplementedError
