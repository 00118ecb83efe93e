"""Finds the routers of Qwen3-MoE, Mixtral and DeepSeek-V3, sets up their load balancing, and runs them in fp32."""

from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from raynpu.accelerators.base import Accelerator
from raynpu.errors import InputError
from raynpu.models.causal_lm.fused import experts
from raynpu.models.causal_lm.schema import ModelConfig
from raynpu.models.changes import runs_code_of
from raynpu.models.routing import Routing, RoutingRules

_BIAS = "e_score_correction_bias"


def routers_of(model: PreTrainedModel) -> dict[int, nn.Module]:
    """Returns the routers by their layer's index. A user's subclass of a router counts too."""
    layers = getattr(getattr(model, "base_model", None), "layers", ())
    found = {number: next(filter(_is_router, layer.modules()), None) for number, layer in enumerate(layers)}
    return {number: router for number, router in found.items() if router is not None}


def _is_router(module: nn.Module) -> bool:
    return any(cls.__module__ in experts.CODE and cls.__name__.endswith("Router") for cls in type(module).__mro__)


def routing_of(model: PreTrainedModel, options: ModelConfig, accelerator: Accelerator) -> Routing | None:
    """Sets up load balancing, or returns None for a model without known routers.

    It also switches the experts to raynpu's grouped matmuls, which unlike transformers' own follow autocast.
    """
    experts.grouped_forwards(model)
    if not (routers := routers_of(model)):
        return None
    # transformers would add a balancing loss of its own.
    model.config.output_router_logits = False
    for router in routers.values():
        _route_in_fp32(router)
    return Routing(
        routers, _rules_of(model, options), accelerator, partial(_own_tokens, model.base_model, accelerator.device)
    )


def _own_tokens(base_model: PreTrainedModel, device: torch.device, is_real: Tensor | None, seen: int) -> Tensor:
    """Returns which of the `seen` tokens that a router got count towards its load.

    The user's loss may call the model on other tokens than the batch's, and then all of those count.
    """
    loop = vars(base_model).get("layer_loop")
    split = loop.split if loop else None
    rows, length = (seen // split.own_length, split.length) if split else (1, seen)
    if is_real is None or is_real.numel() != rows * length:
        is_real = torch.ones(rows, length, dtype=torch.bool, device=device)
    return (loop.own_tokens(is_real.view(rows, length)) if loop else is_real).flatten()


def _rules_of(model: PreTrainedModel, options: ModelConfig) -> RoutingRules:
    router: Any = next(iter(routers_of(model).values()))
    has_bias = hasattr(router, _BIAS)
    return RoutingRules(
        experts=router.num_experts,
        choices=router.top_k,
        loss_weight=(getattr(model.config, "router_aux_loss_coef", None) or 0.0) if options.balance_experts else 0.0,
        has_sigmoid_scores=has_bias,
        bias_name=_BIAS if has_bias else None,
        bias_rate=options.router_bias_rate if options.balance_experts else 0.0,
    )


def check(meta_model: PreTrainedModel, options: ModelConfig) -> str | None:
    """Refuses router settings that would be ignored. Returns a warning for a model that cannot be balanced."""
    rules = _rules_of(meta_model, options) if routers_of(meta_model) else None
    is_default = options.router_bias_rate == ModelConfig.model_fields["router_bias_rate"].default
    if not is_default and not (rules and rules.bias_name):
        raise InputError(f"model.router_bias_rate is for deepseek_v3's selection bias, which {options.family} lacks.")
    if rules:
        if isinstance(rules.loss_weight, bool | str) or not rules.loss_weight >= 0:
            raise InputError(f"model.config.router_aux_loss_coef must be 0 or more; it is {rules.loss_weight!r}.")
        if not 0 < rules.choices <= rules.experts:
            raise InputError(f"model.config.num_experts_per_tok={rules.choices} must be from 1 to {rules.experts}.")
        return None
    known = "raynpu balances the routers of qwen3_moe, mixtral and deepseek_v3 only"
    if getattr(getattr(meta_model, "config", None), "output_router_logits", False):
        raise InputError(f"model.config.output_router_logits asks for a balancing loss, and {known}.")
    if experts.expert_stacks(meta_model):
        return f"This {options.family} model trains without a balancing loss: {known}."
    return None


def _route_in_fp32(router: nn.Module) -> None:
    """Runs an unchanged router in fp32. In half precision many scores tie, and rounding picks the expert."""
    if runs_code_of(router, experts.CODE):
        router.forward = MethodType(_forward_in_fp32, router)


@torch.compiler.disable
def _forward_in_fp32(router: Any, hidden: Tensor) -> tuple[Tensor, ...]:
    attributes = vars(router)
    earlier = {"weight": attributes["weight"]} if "weight" in attributes else {}
    # An attribute shadows the parameter during the call.
    attributes["weight"] = router.weight.float()
    try:
        with torch.autocast(hidden.device.type, enabled=False):
            return type(router).forward(router, hidden.float())
    finally:
        del attributes["weight"]
        attributes |= earlier
