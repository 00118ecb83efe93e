"""How a model is divided among ranks, beyond what FSDP does to any model. This default allows no division."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from raynpu.config.engine import EngineConfig
from raynpu.config.schema import Config
from raynpu.distributed.stage_links import StageLinks
from raynpu.errors import InputError
from raynpu.models.anatomy import Anatomy
from raynpu.models.changes import has_hooks


class ChunkPass(NamedTuple):
    """A micro-batch's forward pass through one chunk of layers."""

    # From the stage before; None in the model's first chunk.
    received: Tensor | None
    # What was sent to the next stage, or else the loss.
    output: Tensor
    is_loss: bool


class Stage(Protocol):
    links: StageLinks
    # The parameters that both the first and the last stage hold.
    tied: list[str]

    def forward(self, chunk: int, loss_of: Callable[[nn.Module], Tensor], model: nn.Module) -> ChunkPass: ...


@dataclass
class HookAgreement:
    # For each part of the model, its modules on this rank.
    parts: dict[str, Callable[[], list[nn.Module]]] = field(default_factory=dict)
    # Those on which a callback has left a hook, on any rank.
    agreed: set[str] = field(default_factory=set)

    def is_hooked(self, part: str) -> bool:
        return part in self.agreed or self.is_hooked_here(part)

    def is_hooked_here(self, part: str) -> bool:
        return any(map(has_hooks, self.parts[part]()))

    def own_flags(self) -> list[bool]:
        return [self.is_hooked_here(part) for part in self.parts]

    def agree(self, summed_flags: list[int]) -> None:
        self.agreed = {part for part, ranks in zip(self.parts, summed_flags, strict=True) if ranks}


class Division:
    """Each `divide_` method is called only for a degree above 1 that `check` has allowed."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._engine = config.engine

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
