"""What raynpu uses of transformers beyond its public interface. Each test fails when transformers changes one thing."""

import ast
import json
import math
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM

from raynpu.models.causal_lm import transformers_private as private
from tests.support.lm.tiny import save_model, tiny_config
from tests.support.runs import ROOT

EXPERTS = "model.layers.1.mlp.experts"


def build(family, **changes):
    return AutoModelForCausalLM.from_config(tiny_config(family, **changes))


def test_no_other_file_imports_what_is_private():
    found = set()
    for file in (ROOT / "raynpu/models/causal_lm").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                if any(name.startswith("transformers.") and name != "transformers.utils" for name in modules):
                    found.add(file.name)
    assert found == {"transformers_private.py"}


def test_the_families_are_listed_and_their_modules_named():
    assert "llama" in private.causal_lm_families() and "vit" not in private.causal_lm_families()
    assert private.modeling_module_name("llama") == transformers.LlamaModel.forward.__module__


@pytest.mark.parametrize("name", ["silu", "gelu_pytorch_tanh"])
def test_an_activation_has_the_class_that_a_model_gets(name):
    assert type(build("llama", hidden_act=name).model.layers[0].mlp.act_fn) is private.activation_class(name)


def test_a_forward_is_transformers_own_once_the_hubs_wrapper_is_removed():
    norm = build("llama").model.norm
    forward = private.forward_without_hub_kernels(norm) or type(norm).forward
    assert forward.__globals__["__name__"] == private.modeling_module_name("llama")
    assert private.forward_without_hub_kernels(nn.Linear(1, 1)) is None


def test_the_source_tells_what_a_family_defines_and_what_it_imports():
    names = private.names_defined_in(transformers.LlamaModel.__module__)
    assert {"LlamaMLP", "apply_rotary_pos_emb"} <= set(names) and "create_causal_mask" not in names


def test_the_source_tells_which_undeclared_settings_a_family_reads():
    def settings(model_class):
        return private.undeclared_settings(model_class.config_class, sys.modules[model_class.__module__])

    assert "head_dim" in settings(transformers.Qwen3MoeModel)
    assert "rotary_pct" in settings(transformers.GPTNeoXModel)


def test_special_floats_are_written_as_in_a_config_file():
    config = tiny_config("llama", limit=math.inf)
    written = {"limit": json.loads(config.to_json_string())["limit"]}
    assert private.encode_special_floats(type(config), {"limit": math.inf}) == written
    assert private.decode_special_floats(type(config), written) == {"limit": math.inf}


def test_the_attention_that_is_set_runs_and_gets_no_mask():
    masks = []

    def attend(module, query, key, value, mask, **_):
        masks.append(mask)
        return value.transpose(1, 2), None

    AttentionInterface.register("records_masks", attend)
    model = build("mistral")
    model.set_attn_implementation("eager")
    assert private.attention_implementation(model.config) == "eager"
    private.set_attention_implementation(model.config, "records_masks")
    model(torch.arange(8)[None])
    assert masks == [None, None]


def test_sdpa_is_what_the_interfaces_hold():
    assert private.stock_sdpa() == (AttentionInterface()["sdpa"], AttentionMaskInterface()["sdpa"])


def test_initialization_can_be_skipped_and_done_for_one_module():
    with private.no_init_weights():
        before = torch.get_rng_state()
        model = build("llama", initializer_range=0.9)
        assert torch.get_rng_state().equal(before)
    private.init_weights(model.lm_head, [model])
    assert model.lm_head.weight.std().item() == pytest.approx(0.9, rel=0.1)


def test_a_model_names_its_blocks_and_its_special_tensors():
    model = build("deepseek_v3")
    assert type(model.model.layers[0]).__name__ in private.block_class_names(model)
    assert "e_score_correction_bias" in private.names_kept_in_fp32(model)
    assert private.is_ignored_on_load("model.layers.61.eh_proj.weight", model)
    assert not private.is_ignored_on_load("model.layers.2.eh_proj.weight", model)


def test_weight_conversion_agrees_with_save_pretrained(tmp_path):
    model = save_model(tmp_path, "mixtral", num_local_experts=12)
    tensors = model.state_dict()
    stored = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(private.to_stored_form(model, dict(tensors)), stored, rtol=0, atol=0)

    renamed = list(private.rename_stored_keys(stored, model))
    assert {each.name for each in renamed} == tensors.keys()
    down = [each for each in renamed if each.name == f"{EXPERTS}.down_proj"]
    assert [each.key for each in down] == [f"model.layers.1.block_sparse_moe.experts.{n}.w2.weight" for n in range(12)]
    assert all(each.pattern in each.converter.source_patterns and "*" in each.pattern for each in down)

    converted = private.converted_names(tensors, private.weight_converters(model))
    assert converted.keys() == {each.name for each in renamed if each.converter}
    assert f"{EXPERTS}.gate_up_proj" in converted
