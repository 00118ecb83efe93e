"""Compares a tiny mixture of any family with transformers' own loop over the experts, and its adapters with peft's."""

import copy

import peft
import pytest
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from raynpu.accelerators.cpu import Cpu
from raynpu.models.causal_lm import routers
from raynpu.models.causal_lm.fused import experts
from raynpu.models.causal_lm.parallel.anatomy import anatomy_of
from raynpu.models.causal_lm.parallel.plans import blocks_of
from raynpu.models.causal_lm.schema import ModelConfig
from raynpu.models.causal_lm.transformers_private import has_experts_interface
from raynpu.models.lora.export import save_adapter
from raynpu.models.lora.layers import add_adapters
from raynpu.models.lora.schema import LoraConfig
from raynpu.models.lora.weights import merged
from tests.support.lm.tiny import tiny_config
from tests.support.runs import largest_difference

CPU = Cpu(0, None)
TOKENS = torch.arange(3, 31).view(2, 14) * 7 % 250
# What gives a family's tiny model a layer of experts with a learned router.
_WITH_EXPERTS = {
    "beam": {"mlp_layer_types": ["dense", "sparse"]},
    "flint": {"mlp_only_layers": [0]},
    "kolibri1_1": {"mlp_only_layers": [0]},
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"]},
    "gemma4_text": {"enable_moe_block": True, "top_k_experts": 2},
}


def tiny_mixture(family):
    torch.manual_seed(0)
    config = tiny_config(family, **_WITH_EXPERTS.get(family, {}))
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager", dtype=torch.float32)
    for module in experts.stock_modules(model).values():
        # Biases start at zero and norms at one, where a wrong expert's would not show.
        for parameter in module.parameters():
            parameter.data.normal_(std=0.2)
    return model


def loss_of(model):
    return model(input_ids=TOKENS, use_cache=False).logits.float().log_softmax(-1)[..., 5].mean()


def gradients_of(model):
    torch.manual_seed(0)
    loss_of(model).backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def check_products_and_loads(plain):
    """The gradients are transformers' own, the loads are the routers' choices, and a bias evens them out."""
    model = copy.deepcopy(plain)
    model.config.router_aux_loss_coef = 0.0
    routing = routers.routing_of(model, ModelConfig(), CPU)
    assert all(isinstance(module.forward, experts.GroupedForward) for module in experts.stock_modules(model).values())
    chosen = []
    for router in routers.routers_of(plain).values():
        router.module.register_forward_hook(lambda module, inputs, output: chosen.append(output[2].flatten()))
    expected = gradients_of(plain)
    with routing.watching(None, 1.0, 1.0):
        assert largest_difference(gradients_of(model), expected) < 2e-5 * max(g.abs().max() for g in expected.values())
    width = routing.counts.shape[1]
    assert routing.counts.sum(0).tolist() == torch.cat(chosen).bincount(minlength=width).tolist()

    before = copy.deepcopy(dict(model.named_buffers()))
    routing.move_biases([[9] + [0] * (width - 1)] * len(routing.layers))
    moves = [buffer - before[name] for name, buffer in model.named_buffers() if "bias" in name.rpartition(".")[2]]
    assert all(move[0] < 0 < move[1] for move in moves)

    # As FSDP and ZeRO hold it.
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        in_bf16 = loss_of(model).item()
    assert in_bf16 == pytest.approx(loss_of(plain).item(), abs=0.3)


def check_balancing_loss(plain):
    """With all the load on the first expert, the loss's gradient lowers that loss."""
    model = copy.deepcopy(plain)
    model.config.router_aux_loss_coef = 1.0
    routing = routers.routing_of(model, ModelConfig(), CPU)
    routing.remember([[9] + [0] * (routing.counts.shape[1] - 1)] * len(routing.layers))

    def balancing_loss():
        torch.manual_seed(0)
        routing.begin_step()
        with routing.watching(None, 1 / TOKENS.numel(), 1.0):
            (0 * loss_of(model)).backward()
        return routing.loss.item()

    before = balancing_loss()
    weights = [p for router in routers.routers_of(model).values() for p in router.module.parameters()]
    weights = [weight for weight in weights if weight.grad is not None]
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights]).item()
    for weight in weights:
        weight.data -= 1e-4 * weight.grad / norm
    assert before - balancing_loss() == pytest.approx(1e-4 * norm, rel=0.2)


def check_anatomy(plain):
    anatomy = anatomy_of(plain, False, False)
    modules = experts.stock_modules(plain).values()
    stacks = [weight for module in modules for weight in module.parameters()]
    assert sum(layer.experts for layer in anatomy.layers) == sum(weight.numel() for weight in stacks)
    assert 0 < anatomy.choices <= anatomy.experts and all(map(experts.has_only_stacks, modules))


def check_adapters(plain, folder, **settings):
    """peft loads the adapter and computes the same, and so does the merged model. Returns the adapted model."""
    options = LoraConfig(rank=3, alpha=5, **settings)
    model = copy.deepcopy(plain)
    add_adapters(model, blocks_of(model), options, routers.parts_for_lora(model))
    # An adapter that the family's code bypasses gets no gradient, and so keeps its zeros.
    for name in gradients_of(model):
        model.get_parameter(name).data.normal_(std=0.1)
    model.eval().zero_grad()
    expected = model(input_ids=TOKENS, use_cache=False).logits
    weights = model.state_dict()
    save_adapter(plain, options, weights, [], "base", folder, torch.float32)
    in_peft = peft.PeftModel.from_pretrained(copy.deepcopy(plain), folder).eval()
    whole = copy.deepcopy(plain).eval()
    whole.load_state_dict(dict(merged(weights, plain, options.scale)))
    for other in (in_peft, whole):
        assert torch.allclose(other(input_ids=TOKENS, use_cache=False).logits, expected, atol=1e-4)
    return model


def all_families():
    """Yields every family of causal language models whose modeling file has the experts interface."""
    for config_class in MODEL_FOR_CAUSAL_LM_MAPPING:
        is_text = "vocab_size" in config_class.__dataclass_fields__
        if is_text and has_experts_interface(MODEL_FOR_CAUSAL_LM_MAPPING[config_class]):
            yield config_class.model_type
