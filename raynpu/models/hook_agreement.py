"""Lets ranks that divide a model agree on where the user has put hooks, since a hook changes their collectives."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn

from raynpu.models.changes import has_hooks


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
