"""LoRA on a mixture's experts, and under tensor and expert parallelism."""

import peft
import pytest
import torch

from raynpu import InputError
from raynpu.formats.config import migrate_stored
from raynpu.models.causal_lm.parallel.plans import blocks_of
from raynpu.models.causal_lm.routers import parts_for_lora
from raynpu.models.lora.schema import LoraConfig
from raynpu.models.lora.targets import find_targets
from raynpu.models.lora.weights import adapted_layers, adapted_stacks
from tests.support.lm import mixtures
from tests.support.lm.layouts import divided
from tests.support.runs import ENGINES, largest_difference
from tests.unit.models.test_lora import assert_exports_score_as_the_run, make_base

thorough = pytest.mark.thorough
STACKS = ["gate_up_proj", "down_proj"]
# A larger epsilon keeps Adam from blowing up the rounding in gradients that are truly zero.
SHORT = {"train.steps": 3, "optimizer.eps": 1e-4, "train.micro_batch_size": 2}


def leaves(names):
    return list(dict.fromkeys(name.rpartition(".")[2] for name in names))


@pytest.mark.parametrize(
    ("family", "settings", "stacks"),
    [
        ("qwen3_moe", {"target_modules": "all-linear", "dropout": 0.1}, STACKS),
        ("gpt_oss", {}, STACKS),
        ("deepseek_v3", {}, STACKS),
        ("deepseek_v3", {"experts": False}, []),
        ("deepseek_v3", {"target_modules": ["experts.down_proj"]}, ["down_proj"]),
        ("deepseek_v3", {"target_modules": ["gate_proj", "up_proj"]}, ["gate_up_proj"]),
    ],
)
def test_peft_loads_the_adapter_and_computes_the_same(tmp_path, family, settings, stacks):
    model = mixtures.check_adapters(mixtures.tiny_mixture(family), tmp_path, **settings)
    assert leaves(adapted_stacks(model.state_dict())) == stacks


def test_the_gradients_are_pefts_and_the_adapters_can_be_switched_off(tmp_path):
    plain = mixtures.tiny_mixture("qwen3_moe")
    model = mixtures.check_adapters(plain, tmp_path)
    own = mixtures.gradients_of(model)
    for module in model.modules():
        if isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer):
            module.enable_adapters(False)
    assert mixtures.loss_of(model).item() == pytest.approx(mixtures.loss_of(plain).item(), abs=1e-6)

    theirs = mixtures.gradients_of(peft.PeftModel.from_pretrained(plain, tmp_path, is_trainable=True).base_model.model)
    experts = "model.layers.0.mlp.experts"
    of_a = own[f"{experts}.expert_adapters.gate_up_proj.lora_A.default.weight"]
    of_b = own[f"{experts}.expert_adapters.down_proj.lora_B.default.weight"]
    assert torch.allclose(of_a.flatten(0, 1), theirs[f"{experts}.base_layer.lora_A.default.weight"], atol=1e-6)
    assert torch.allclose(of_b.permute(1, 2, 0).flatten(1), theirs[f"{experts}.lora_B.default.weight"], atol=1e-6)
    assert of_a.abs().max() > 1e-4 and len(own) == len(theirs)


def test_half_of_a_joined_stack_is_refused():
    model = mixtures.tiny_mixture("deepseek_v3")
    with pytest.raises(InputError, match="only one of gate_proj and up_proj"):
        find_targets(model, blocks_of(model), LoraConfig(target_modules=["up_proj"]), parts_for_lora(model))


def test_a_stored_run_keeps_its_targets(tmp_path):
    stored = migrate_stored({"version": 1, "task": "lm", "model": {"lora": {"target_modules": None}}})
    model = mixtures.tiny_mixture("gemma4_text")
    options = LoraConfig(**stored["model"]["lora"])
    found = find_targets(model, blocks_of(model), options, parts_for_lora(model))
    assert not found.stacks and "model.layers.0.router.proj" in found.layers
    adapted = mixtures.check_adapters(mixtures.tiny_mixture("gemma4_text"), tmp_path).state_dict()
    assert adapted_stacks(adapted) and "model.layers.0.router.proj" not in adapted_layers(adapted)


@thorough
@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        ("deepseek_v3", [divided(tp=2, ep=2, activation_checkpointing=True), ENGINES["zero3"] | {"train.steps": 4}]),
        ("gpt_neox", [divided(tp=2)]),
    ],
)
def test_the_losses_are_the_same_on_any_layout(train, tmp_path, family, layouts):
    settings = [make_base(tmp_path, family), SHORT]
    whole = train(*settings, {"train.steps": 2 + len(layouts)}, name="whole")
    run = train(*settings, layouts[0], workers=2)
    for layout in layouts[1:]:
        run = train(*settings, layout, {"engine": {"tensor_parallel": 1, "expert_parallel": 1}}, workers=2)
    assert run.curve("train/grad_norm") == pytest.approx(whole.curve("train/grad_norm"), rel=1e-5)
    assert largest_difference(run.curve(), whole.curve()) < 1e-5
    assert largest_difference(run.tensors(), whole.tensors()) < 1e-5
    assert_exports_score_as_the_run(run, tmp_path / "base", tmp_path / "adapter")
