"""Counts the tokens that each expert of a mixture gets, and balances the load, alike under any parallelism.

The usual balancing loss multiplies each expert's share of the choices by its mean probability, both over one
micro-batch, and so changes with the micro-batch. Here the shares are those of the whole previous step. The loss is then
a sum over tokens, like any other term.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from raynpu.accelerators.base import Accelerator

# For each layer of experts, how many tokens chose each expert.
Loads = list[list[int]]
# Takes the micro-batch's mask of real tokens, or None, and the number of tokens that a router has seen on this rank.
# Returns for each of these tokens whether this rank counts it.
OwnTokens = Callable[[Tensor | None, int], Tensor]
# How a router's first result becomes each expert's probability. A sigmoid's scores are divided by their sum.
Scores = Literal["softmax", "sigmoid", "probabilities"]


@dataclass(frozen=True)
class Router:
    """A layer's router, which returns its logits, the chosen experts' weights and their indices, and perhaps more."""

    module: nn.Module
    # The module and the name of the buffer that shifts the router's choices, if it has one.
    bias: tuple[nn.Module, str] | None


@dataclass(frozen=True)
class RoutingRules:
    """How a model's routers choose experts, and how their load is balanced."""

    experts: int
    choices: int
    loss_weight: float
    scores: Scores
    # How far a router's bias moves in a step.
    bias_rate: float


@dataclass(frozen=True)
class _Watched:
    # [rows, tokens], false for padding. None counts every token.
    is_real: Tensor | None
    # A token's weight in the step's loss, which is 0 in a filler, and that loss's factor in the backward pass.
    token_weight: float
    gradient_scale: float


class Routing:
    """Hooks into the routers, to count their choices and to add the gradient of the balancing loss."""

    def __init__(
        self, routers: dict[int, Router], rules: RoutingRules, accelerator: Accelerator, own_tokens: OwnTokens
    ) -> None:
        """`routers` has the routers by their layers' numbers."""
        self.layers = list(routers)
        self._rules = rules
        self._accelerator = accelerator
        self._routers = dict(enumerate(routers.values()))
        for row, router in self._routers.items():
            router.module.register_forward_hook(partial(self._on_routed, row))
        self._own_tokens = own_tokens
        self._watched: _Watched | None = None
        self._shares = self._shares_of([[1] * rules.experts] * len(routers))
        self.begin_step()

    @property
    def has_loss(self) -> bool:
        return self._rules.loss_weight > 0

    @property
    def has_bias(self) -> bool:
        return self._rules.bias_rate > 0

    def keep_routers_in(self, model: nn.Module) -> None:
        """Forgets the routers that are not in `model`, as after a pipeline stage has dropped layers."""
        held = set(model.modules())
        self._routers = {row: router for row, router in self._routers.items() if router.module in held}

    def begin_step(self) -> None:
        device = self._accelerator.device
        # This rank's parts of the step's sums. Ascend would add int64 up on its slow AI CPU.
        self.counts = torch.zeros(len(self.layers), self._rules.experts, dtype=torch.int32, device=device)
        self.loss = torch.zeros((), device=device)

    @contextmanager
    def watching(self, is_real: Tensor | None, token_weight: float, gradient_scale: float) -> Iterator[None]:
        """Counts and balances within the block, which wraps a forward pass and not its recomputation."""
        self._watched = _Watched(is_real, token_weight, gradient_scale)
        try:
            yield
        finally:
            self._watched = None

    def by_layer(self, counts: list[int]) -> Loads:
        """Splits a flat list of counts into one list for each layer."""
        return [counts[start : start + self._rules.experts] for start in range(0, len(counts), self._rules.experts)]

    def metrics_of(self, loads: Loads) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for layer, counts in zip(self.layers, loads, strict=True):
            metrics[f"train/experts/load/{layer}"] = max(counts) * len(counts) / max(sum(counts), 1)
            metrics[f"train/experts/idle/{layer}"] = counts.count(0)
        return metrics

    def remember(self, loads: Loads) -> None:
        """Stores a step's loads, which the next step's balancing loss uses."""
        self._shares = self._shares_of(loads)

    def move_biases(self, loads: Loads) -> None:
        """Shifts each unfrozen router's bias towards experts with less than the mean load, as in DeepSeek-V3."""
        if not self.has_bias:
            return
        counts = torch.tensor(loads)
        directions = torch.sign(counts.sum(1, keepdim=True) - counts * self._rules.experts)
        moves = self._accelerator.to_device(directions * self._rules.bias_rate)
        for row, router in self._routers.items():
            if router.bias and any(parameter.requires_grad for parameter in router.module.parameters()):
                owner, name = router.bias
                # ZAYA's bias has one more entry, for skipping the experts.
                owner.get_buffer(name)[: self._rules.experts].add_(moves[row])

    def _shares_of(self, loads: Loads) -> Tensor:
        """Returns each expert's share of the tokens. As in transformers, a layer's shares add up to top-k."""
        counts = torch.tensor(loads, dtype=torch.float64)
        shares = self._rules.choices * counts / counts.sum(1, keepdim=True).clamp(min=1)
        return self._accelerator.to_device(shares.float())

    @torch.compiler.disable
    def _on_routed(self, row: int, router: nn.Module, inputs: object, output: object) -> tuple[Tensor, ...] | None:
        watched = self._watched
        if watched is None or not torch.is_grad_enabled():
            return None
        if not isinstance(output, tuple) or len(output) < 3:
            warnings.warn(
                f"{type(router).__name__} returns no logits, weights and choices, so it is not balanced.", stacklevel=1
            )
            return None
        logits, weights, choices, *rest = output
        is_real = self._own_tokens(watched.is_real, len(logits)) & (watched.token_weight > 0)
        self.counts[row].scatter_add_(0, choices.flatten(), is_real[:, None].expand_as(choices).flatten().int())
        if not self.has_loss:
            return None
        weight = watched.token_weight * self._rules.loss_weight * self._rules.experts / len(self.layers)
        losses, gradient = self._loss_and_gradient(logits.detach().float(), self._shares[row])
        self.loss += weight * (losses * is_real).sum()
        gradient *= is_real[:, None] * (weight * watched.gradient_scale)
        return logits, _WithGradient.apply(weights, logits, gradient), choices, *rest

    def _loss_and_gradient(self, logits: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's expected expert share, and its gradient with respect to the logits."""
        # ZAYA has one more logit, for skipping the experts.
        if skipping := logits.shape[1] - len(shares):
            shares = nn.functional.pad(shares, (0, skipping))
        if self._rules.scores == "probabilities":
            return (logits * shares).sum(-1), shares.repeat(len(logits), 1)
        if self._rules.scores == "sigmoid":
            scores = logits.sigmoid()
            probabilities = scores / scores.sum(-1, keepdim=True).clamp(min=1e-20)
            slopes = 1 - scores
        else:
            probabilities = logits.softmax(-1)
            slopes = logits.new_ones(())
        losses = (probabilities * shares).sum(-1)
        return losses, probabilities * (shares - losses[:, None]) * slopes


class _WithGradient(torch.autograd.Function):
    """Returns `weights` unchanged, and gives `logits` a precomputed gradient in the backward pass.

    So the balancing term need not be added to the loss, which may be the user's own or on another pipeline stage.
    """

    @staticmethod
    def forward(ctx: Any, weights: Tensor, logits: Tensor, gradient: Tensor) -> Tensor:
        # Not a saved tensor, which recomputing would expect to be saved again.
        ctx.gradient = gradient
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        return upstream, ctx.gradient, None
