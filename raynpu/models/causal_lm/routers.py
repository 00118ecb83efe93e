"""Finds the routers of the families with transformers' experts interface, balances them, and runs them in fp32."""

from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from raynpu.accelerators.base import Accelerator
from raynpu.errors import InputError
from raynpu.models.causal_lm import transformers_private
from raynpu.models.causal_lm.fused import experts
from raynpu.models.causal_lm.schema import ModelConfig
from raynpu.models.changes import runs_code_of
from raynpu.models.lora.mixture import MixtureParts
from raynpu.models.routing import Router, Routing, RoutingRules, Scores

# The names of the tensor that shifts a router's choices. The router holds it, or the block around the router does.
_BIASES = ("e_score_correction_bias", "expert_bias", "balancing_biases")
# A router with such a bias has sigmoid scores, and one without has a softmax. These routers are the exceptions.
_SCORES: dict[str, Scores] = {
    "Ernie4_5_MoeTopKRouter": "softmax",
    "FlintTopKRouter": "sigmoid",
    "Gemma4TextRouter": "probabilities",
    "Lfm2MoeTopKRouter": "sigmoid",
    "LongcatFlashTopkRouter": "softmax",
    "ZayaRouter": "softmax",
}


def routers_of(model: nn.Module) -> dict[int, Router]:
    """Returns the routers by their layer's index. A user's subclass of a router counts too."""
    layers = getattr(getattr(model, "base_model", None), "layers", ())
    found = {number: _router_in(layer) for number, layer in enumerate(layers)}
    return {number: router for number, router in found.items() if router is not None}


def _router_in(layer: nn.Module) -> Router | None:
    for block in layer.modules():
        if (router := next(filter(_stock_router_class, block.children()), None)) is not None:
            # A bias that is a parameter stays as it is, since the engines shard and round those.
            buffers = [(owner, name) for owner in (router, block) for name, _ in owner.named_buffers(recurse=False)]
            return Router(router, next(((owner, name) for owner, name in buffers if name in _BIASES), None))
    return None


def _stock_router_class(module: nn.Module) -> type | None:
    """Returns the router class of transformers that the module is or derives from, or None."""
    for cls in filter(transformers_private.has_experts_interface, type(module).__mro__):
        # DeepSeek-V4's first layers look their choices up by token, so nothing could balance them.
        if cls.__name__.endswith(("Router", "MoEV1Gate")) and not cls.__name__.endswith("HashRouter"):
            return cls
    return None


def parts_for_lora(model: nn.Module) -> MixtureParts:
    """Returns a mixture's stacks and routers. It switches the experts to the grouped matmuls, which apply adapters."""
    experts.grouped_forwards(model)
    stacks = {
        f"{owner}.{name}": projection
        for owner, module in experts.stock_modules(model).items()
        for name, projection in experts.projections_of(module).items()
    }
    return MixtureParts(stacks, [router.module for router in routers_of(model).values()])


def routing_of(model: PreTrainedModel, options: ModelConfig, accelerator: Accelerator) -> Routing | None:
    """Sets up load balancing, or returns None for a model without known routers.

    It also switches the experts to raynpu's grouped matmuls, which unlike transformers' own follow autocast.
    """
    experts.grouped_forwards(model)
    if (rules := _rules_of(model, options)) is None:
        return None
    # transformers would add a balancing loss of its own.
    model.config.output_router_logits = False
    routers = routers_of(model)
    for router in routers.values():
        _route_in_fp32(router.module)
    return Routing(routers, rules, accelerator, partial(_own_tokens, model.base_model, accelerator.device))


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


def _rules_of(model: PreTrainedModel, options: ModelConfig) -> RoutingRules | None:
    """Returns the rules of the model's routers, or None if it has none, or its layers differ in their sizes."""
    routers = routers_of(model)
    layers = {number: model.base_model.layers[number] for number in routers}
    sizes = {_sizes_of(router.module, layers[number], model) for number, router in routers.items()}
    if len(sizes) != 1:
        return None
    ((count, choices),) = sizes
    first = min(routers)
    scores = _scores_of(routers[first].module, layers[first])
    has_bias = any(router.bias for router in routers.values())
    # The rate suits scores of up to 1. Those of a softmax add up to 1.
    bias_rate = options.router_bias_rate / (1 if scores == "sigmoid" else count)
    return RoutingRules(
        experts=count,
        choices=choices,
        loss_weight=(getattr(model.config, "router_aux_loss_coef", None) or 0.0) if options.balance_experts else 0.0,
        scores=scores,
        bias_rate=bias_rate if has_bias and options.balance_experts else 0.0,
    )


def _sizes_of(router: nn.Module, layer: nn.Module, model: PreTrainedModel) -> tuple[int, int]:
    """Returns how many experts a router chooses from, and how many it chooses for a token."""
    # LongCat's router also chooses among experts that have no weights.
    stated = [getattr(router, name, None) for name in ("n_routed_experts", "num_experts")]
    stacked = [len(stack) for stack in experts.expert_stacks(layer)]
    choices = getattr(router, "top_k", None)
    count = next((size for size in (*stated, *stacked) if isinstance(size, int)), 0)
    return count, choices if isinstance(choices, int) else experts.choices_per_token(model.config)


def _scores_of(router: nn.Module, layer: nn.Module) -> Scores:
    if listed := _SCORES.get(getattr(_stock_router_class(router), "__name__", "")):
        return listed
    has_bias = any(hasattr(module, name) for module in layer.modules() for name in _BIASES)
    return "sigmoid" if has_bias or getattr(router, "expert_selection_fn", None) == "sigmoid" else "softmax"


def check(meta_model: PreTrainedModel, options: ModelConfig) -> str | None:
    """Refuses router settings that would be ignored. Returns a warning for a mixture that will not be balanced."""
    rules = _rules_of(meta_model, options)
    has_bias = rules is not None and any(router.bias for router in routers_of(meta_model).values())
    if options.router_bias_rate != ModelConfig.model_fields["router_bias_rate"].default and not has_bias:
        raise InputError(
            f"model.router_bias_rate moves a selection bias such as deepseek_v3's, which {options.family} lacks."
        )
    if rules is None:
        return _check_unknown_routers(meta_model, options)
    if isinstance(rules.loss_weight, bool | str) or not rules.loss_weight >= 0:
        raise InputError(f"model.config.router_aux_loss_coef must be 0 or more; it is {rules.loss_weight!r}.")
    if not 0 < rules.choices <= rules.experts:
        raise InputError(f"model.config.num_experts_per_tok={rules.choices} must be from 1 to {rules.experts}.")
    is_stated = getattr(meta_model.config, "router_aux_loss_coef", None) is not None
    if options.balance_experts and not options.lora and not has_bias and not is_stated:
        return (
            f"This {options.family} model trains without a balancing loss, since its config has no weight for one. "
            "Set model.config.router_aux_loss_coef, such as 0.001."
        )
    return None


def _check_unknown_routers(meta_model: PreTrainedModel, options: ModelConfig) -> str | None:
    known = "raynpu balances only the routers of transformers' experts interface, with as many experts in each layer"
    if getattr(getattr(meta_model, "config", None), "output_router_logits", False):
        raise InputError(f"model.config.output_router_logits asks for a balancing loss, and {known}.")
    if not experts.expert_stacks(meta_model):
        return None
    is_out_of_reach = options.lora and options.lora.experts and not experts.stock_modules(meta_model)
    frozen = " Its experts get no adapters either." if is_out_of_reach else ""
    return f"This {options.family} model trains without a balancing loss: {known}.{frozen}"


def _route_in_fp32(router: nn.Module) -> None:
    """Runs an unchanged router in fp32. In half precision many scores tie, and rounding picks the expert."""
    if runs_code_of(router, "transformers."):
        router.forward = MethodType(_forward_in_fp32, router)


@torch.compiler.disable
def _forward_in_fp32(router: nn.Module, hidden: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor, ...]:
    places = [(module, name) for module in router.modules() for name, _ in module.named_parameters(recurse=False)]
    earlier = [vars(module).get(name) for module, name in places]
    # An attribute shadows each parameter during the call.
    for module, name in places:
        vars(module)[name] = getattr(module, name).float()
    try:
        with torch.autocast(hidden.device.type, enabled=False):
            return type(router).forward(router, hidden.float(), *arguments, **keywords)
    finally:
        for (module, name), shadow in zip(places, earlier, strict=True):
            del vars(module)[name]
            if shadow is not None:
                vars(module)[name] = shadow
